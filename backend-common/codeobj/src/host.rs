//! The GPU code within a host executable or library.

use std::ffi::CStr;

use evenbeat_core::device::{DeviceInfo, Vendor};
use memchr::memmem::Finder;
use object::LittleEndian as LE;
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, FileHeader64};
use object::read::ReadRef;
use object::read::elf::{Dyn, FileHeader, SectionHeader, SectionTable};

use crate::bundle::{select, targets};
use crate::length::image_len;
use crate::{Error, Target, nvidia, zstd};

/// Where each vendor's compiler puts its images.
const HIP_SECTION: &str = ".hip_fatbin";
const CUDA_SECTION: &str = ".nv_fatbin";
/// Where NVIDIA's libraries keep code that they load by themselves.
const DATA_SECTIONS: [&str; 5] = [".cask_resource", ".rodata", ".lrodata", ".data", ".ldata"];
/// A file's PTX is left out if there is more than this, which a driver would compile for minutes.
/// cuFFT has 400 MB, of which a program uses a few pieces.
const PTX_BYTES: u64 = 16 << 20;

/// An executable or a library, of which only the parts that are needed are read.
pub struct HostFile<'a, R: ReadRef<'a>> {
    data: R,
    sections: SectionTable<'a, FileHeader64<LE>, R>,
}

/// The code that one image in a file has for a GPU.
pub struct Embedded {
    /// What a server is sent. It is as compressed as it is in the file.
    pub code: Vec<u8>,
    /// What a process will ask to load, if that is not the same: cuBLASLt expands its own kernels.
    pub expanded: Option<Vec<u8>>,
}

/// The targets that a host executable or library carries code for, each once. It is empty if the
/// file has no `.hip_fatbin` section.
pub fn host_targets(executable: &[u8]) -> Result<Vec<Target>, Error> {
    let mut found = Vec::new();
    for image in bundles(HostFile::parse(executable)?.section(HIP_SECTION)?) {
        for target in targets(image?)? {
            if !found.contains(&target) {
                found.push(target);
            }
        }
    }
    Ok(found)
}

impl<'a, R: ReadRef<'a>> HostFile<'a, R> {
    /// Reads its table of sections.
    pub fn parse(data: R) -> Result<Self, Error> {
        Ok(Self { data, sections: FileHeader64::<LE>::parse(data)?.sections(LE, data)? })
    }

    /// The names of the libraries that it needs.
    pub fn needed(&self) -> Vec<&'a [u8]> {
        self.dynamic(&[DT_NEEDED]).unwrap_or_default()
    }

    /// The folders in which it has those looked for, as it spells them.
    pub fn search_path(&self) -> Vec<&'a [u8]> {
        let lists = self.dynamic(&[DT_RPATH, DT_RUNPATH]).unwrap_or_default();
        lists.into_iter().flat_map(|list| list.split(|&byte| byte == b':')).collect()
    }

    /// Whether a vendor's compiler has built any of it.
    pub fn has_code(&self, vendor: Vendor) -> bool {
        let name = if vendor == Vendor::Amd { HIP_SECTION } else { CUDA_SECTION };
        self.sections.section_by_name(LE, name.as_bytes()).is_some()
    }

    /// Gives all its code for a GPU, in the file's order but for PTX, which comes last. Whatever is
    /// damaged is passed over, and gives its error if a process asks for it.
    pub fn each_code(&self, gpu: &DeviceInfo, mut found: impl FnMut(Embedded)) {
        if !self.has_code(gpu.vendor) {
            return;
        }
        match gpu.vendor {
            Vendor::Amd => {
                let Ok(target) = gpu.arch.parse() else { return };
                let images = bundles(self.section(HIP_SECTION).unwrap_or_default());
                for code in images.filter_map(|image| select(image.ok()?, &target).ok()) {
                    found(Embedded { code: code.into_owned(), expanded: None });
                }
            }
            Vendor::Nvidia => self.each_nvidia_code(&gpu.arch, found),
        }
    }

    fn each_nvidia_code(&self, arch: &str, mut found: impl FnMut(Embedded)) {
        let mut ptx = Vec::new();
        let mut ptx_bytes = 0_u64;
        let magic = [nvidia::MAGIC, nvidia::VERSION_AND_SIZE].concat();
        for name in [CUDA_SECTION].into_iter().chain(DATA_SECTIONS) {
            let fat_binary = |rest: &'a [u8]| {
                let image = rest.get(..image_len(|len| rest.get(..len)).ok()?)?;
                let Ok(code) = nvidia::select(image, arch) else { return Some(image.len()) };
                let len = nvidia::ptx_len(&code);
                let embedded = Embedded { code: code.into_owned(), expanded: None };
                ptx_bytes = ptx_bytes.saturating_add(len);
                match len {
                    0 => found(embedded),
                    _ if ptx_bytes <= PTX_BYTES => ptx.push(embedded),
                    _ => ptx.clear(),
                }
                Some(image.len())
            };
            for between in search(self.section(name).unwrap_or_default(), &magic, fat_binary) {
                search(between, zstd::MAGIC, |rest| {
                    let (frame, len) = zstd::frame(rest)?;
                    if let Some((code, cubin)) = nvidia::wrap_frame(frame, len, arch) {
                        found(Embedded { code, expanded: Some(cubin) });
                    }
                    Some(frame.len())
                });
            }
        }
        ptx.into_iter().for_each(found);
    }

    /// It is empty if there is none of that name.
    fn section(&self, name: &str) -> Result<&'a [u8], Error> {
        let section = self.sections.section_by_name(LE, name.as_bytes());
        Ok(section.map_or(Ok(&[][..]), |(_, section)| section.data(LE, self.data))?)
    }

    /// The strings of the dynamic section that have one of some tags.
    fn dynamic(&self, tags: &[u32]) -> Option<Vec<&'a [u8]>> {
        const LONGEST: u64 = 64 << 10;
        let (entries, strings) = self.sections.dynamic(LE, self.data).ok()??;
        let (start, len) = self.sections.section(strings).ok()?.file_range(LE)?;
        let wanted =
            entries.iter().filter(|it| it.tag32(LE).is_some_and(|tag| tags.contains(&tag)));
        // The whole table can be tens of megabytes.
        let string = |at: u64| {
            let bytes =
                self.data.read_bytes_at(start.checked_add(at)?, len.checked_sub(at)?.min(LONGEST));
            Some(CStr::from_bytes_until_nul(bytes.ok()?).ok()?.to_bytes())
        };
        Some(wanted.filter_map(|entry| string(entry.d_val(LE))).collect())
    }
}

/// The linker joins one bundle for each source file, with zeros between them.
fn bundles(mut rest: &[u8]) -> impl Iterator<Item = Result<&[u8], Error>> {
    std::iter::from_fn(move || {
        let all = std::mem::take(&mut rest);
        let all = &all[all.iter().position(|&byte| byte != 0)?..];
        let split = |len| all.split_at_checked(len).ok_or_else(Error::truncated);
        Some(image_len(|len| all.get(..len)).and_then(split).map(|(image, after)| {
            rest = after;
            image
        }))
    })
}

/// Has `take` look at the bytes from each occurrence of a magic on. It says how many of them are
/// one object, if any are. Gives what lies between the objects.
fn search<'a>(
    bytes: &'a [u8],
    magic: &[u8],
    mut take: impl FnMut(&'a [u8]) -> Option<usize>,
) -> Vec<&'a [u8]> {
    let finder = Finder::new(magic);
    let mut between = Vec::new();
    let mut end_of_last = 0;
    let mut at = 0;
    while let Some(offset) = finder.find(&bytes[at..]) {
        let start = at + offset;
        at = start + magic.len();
        if let Some(len) = take(&bytes[start..]) {
            between.push(&bytes[end_of_last..start]);
            at = at.max(start + len);
            end_of_last = at;
        }
    }
    between.push(&bytes[end_of_last..]);
    between
}
