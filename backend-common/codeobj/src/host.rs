//! The GPU code within a host executable or library.

use std::ffi::CStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use evenbeat_core::device::{DeviceInfo, Vendor};
use object::LittleEndian as LE;
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, FileHeader64, SectionHeader64};
use object::read::elf::{Dyn, FileHeader, SectionHeader, SectionTable};
use object::read::{ReadCache, ReadRef};

use crate::bundle::{extract, targets_in};
use crate::fields::{Source, in_file, number, part};
use crate::kpack::{self, Archives, Reference};
use crate::length::len_of;
use crate::search::{Found, search};
use crate::{Error, Target, nvidia};

/// Where each vendor's compiler puts its images.
const HIP_SECTION: &str = ".hip_fatbin";
const CUDA_SECTION: &str = ".nv_fatbin";
/// What a file has once its images have been moved to archives, and the wrappers that number them.
const REFERENCE_SECTION: &str = ".rocm_kpack_ref";
const WRAPPER_SECTION: &str = ".hipFatBinSegment";
const WRAPPER_BYTES: usize = 24;
/// Where NVIDIA's libraries keep code that they load by themselves.
const DATA_SECTIONS: [&str; 5] = [".cask_resource", ".rodata", ".lrodata", ".data", ".ldata"];
/// A file's PTX is left out if there is more than this, which a driver would compile for minutes.
/// cuFFT has 400 MB, of which a program uses a few pieces.
const PTX_BYTES: u64 = 16 << 20;

/// An executable or a library, of which only the parts that are needed are read.
pub struct HostFile<F: Read + Seek = Arc<File>> {
    /// It keeps all that is read through it, so code, which can have gigabytes, is not.
    cache: ReadCache<F>,
    file: F,
    /// Its real path, from which its archives are found.
    path: PathBuf,
}

/// The code that one image in a file has for a GPU.
pub struct Embedded {
    /// What a server is sent. It is as compressed as it is in the file.
    pub code: Vec<u8>,
    /// What a process will ask to load, if that is not the same: cuBLASLt expands its own kernels.
    pub expanded: Option<Vec<u8>>,
}

/// The targets that a host executable or library has AMD's code for, each once.
pub fn host_targets(path: &Path) -> Result<Vec<Target>, Error> {
    HostFile::open(path)?.targets()
}

impl HostFile {
    /// Opens a plain file, and reads its table of sections.
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Opening anything else could block.
        if !path.metadata()?.is_file() {
            return Err(Error::Unrecognised);
        }
        Self::parse(Arc::new(File::open(path)?), path.canonicalize()?)
    }
}

impl<F: Read + Seek + Clone> HostFile<F> {
    /// The same, for a file's contents and its real path.
    pub fn parse(file: F, path: PathBuf) -> Result<Self, Error> {
        let parsed = Self { cache: ReadCache::new(file.clone()), file, path };
        parsed.sections()?;
        Ok(parsed)
    }

    /// The names of the libraries that it needs.
    pub fn needed(&self) -> Vec<&[u8]> {
        self.dynamic(&[DT_NEEDED]).unwrap_or_default()
    }

    /// The name that it gives itself, if it is a library.
    pub fn soname(&self) -> Option<&[u8]> {
        self.dynamic(&[DT_SONAME])?.pop()
    }

    /// The folders in which it has those looked for, as it spells them.
    pub fn search_path(&self) -> Vec<&[u8]> {
        let lists = self.dynamic(&[DT_RPATH, DT_RUNPATH]).unwrap_or_default();
        lists.into_iter().flat_map(|list| list.split(|&byte| byte == b':')).collect()
    }

    /// Whether a vendor's compiler has built any of it.
    pub fn has_code(&self, vendor: Vendor) -> bool {
        let names: &[_] = match vendor {
            Vendor::Amd => &[HIP_SECTION, REFERENCE_SECTION],
            Vendor::Nvidia => &[CUDA_SECTION],
        };
        names.iter().any(|name| self.header(name).is_some())
    }

    /// The targets that it has AMD's code for, each once.
    pub fn targets(&self) -> Result<Vec<Target>, Error> {
        let mut found = Vec::new();
        let mut add = |targets: Vec<Target>| {
            targets.into_iter().for_each(|it| found.extend((!found.contains(&it)).then_some(it)));
        };
        match self.archived()? {
            // A file is built for the same targets throughout, and each try is a search of the disk.
            Some((reference, numbers)) => {
                let first = numbers.first().copied().unwrap_or(0);
                add(Archives::default().targets(&self.path, &reference, first));
            }
            None => self.each_bundle(|bundle, len| targets_in(bundle, len).map(&mut add))?,
        }
        Ok(found)
    }

    /// Gives all its code for a GPU, in the file's order but for PTX, which comes last. Whatever is
    /// damaged is passed over, and gives its error if a process asks for it.
    pub fn each_code(&self, gpu: &DeviceInfo, mut found: impl FnMut(Embedded)) {
        if !self.has_code(gpu.vendor) {
            return;
        }
        match gpu.vendor {
            Vendor::Amd => {
                _ = self.each_amd_code(&gpu.arch, |code| found(Embedded { code, expanded: None }));
            }
            Vendor::Nvidia => self.each_nvidia_code(&gpu.arch, found),
        }
    }

    fn each_amd_code(&self, arch: &str, mut found: impl FnMut(Vec<u8>)) -> Result<(), Error> {
        let gpu = arch.parse()?;
        let Some((reference, numbers)) = self.archived()? else {
            return self.each_bundle(|bundle, len| {
                extract(bundle, len, &gpu).into_iter().for_each(&mut found);
                Ok(())
            });
        };
        let mut archives = Archives::default();
        let code = |number| archives.code(&self.path, &reference, number, &gpu).ok();
        numbers.into_iter().filter_map(code).for_each(found);
        Ok(())
    }

    /// Its reference and the number of each wrapper, if its code is in archives.
    fn archived(&self) -> Result<Option<(Reference, Vec<u32>)>, Error> {
        let reference = self.section(REFERENCE_SECTION)?;
        if reference.is_empty() {
            return Ok(None);
        }
        let wrappers = self.section(WRAPPER_SECTION)?.chunks_exact(WRAPPER_BYTES);
        let moved = wrappers.filter(|it| it.starts_with(&kpack::WRAPPER_MAGIC.to_le_bytes()));
        let numbers = moved.filter_map(|wrapper| Some(number(wrapper, 16, 4).ok()? as u32));
        Ok(Some((Reference::read(|len| reference.get(..len))?, numbers.collect())))
    }

    /// The linker joins one bundle for each source file, with zeros between them.
    fn each_bundle(
        &self,
        mut visit: impl FnMut(Source, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (start, len) = self.range(HIP_SECTION);
        let file = in_file(&self.file);
        let section = part(&file, start, len);
        let mut at = 0;
        let mut page = [0; 4096];
        while at < len {
            let page = &mut page[..(len - at).min(4096) as usize];
            section(at, page)?;
            let zeros = page.iter().take_while(|&&byte| byte == 0).count();
            at += zeros as u64;
            if zeros < page.len() {
                let bundle_len = len_of(&part(&section, at, len - at))?;
                visit(&part(&section, at, bundle_len), bundle_len)?;
                at = at.saturating_add(bundle_len);
            }
        }
        Ok(())
    }

    fn each_nvidia_code(&self, arch: &str, mut found: impl FnMut(Embedded)) {
        let mut ptx = Vec::new();
        let mut ptx_bytes = 0_u64;
        let mut visit = |object: Found| match object {
            Found::FatBinary(image) => {
                let Ok(code) = nvidia::select(image, arch) else { return };
                let len = nvidia::ptx_len(&code);
                let embedded = Embedded { code: code.into_owned(), expanded: None };
                ptx_bytes = ptx_bytes.saturating_add(len);
                match len {
                    0 => found(embedded),
                    _ if ptx_bytes <= PTX_BYTES => ptx.push(embedded),
                    _ => ptx.clear(),
                }
            }
            Found::Frame(frame, len) => {
                if let Some((code, cubin)) = nvidia::wrap_frame(frame, len, arch) {
                    found(Embedded { code, expanded: Some(cubin) });
                }
            }
        };
        for name in [CUDA_SECTION].into_iter().chain(DATA_SECTIONS) {
            let (start, len) = self.range(name);
            search(&part(&in_file(&self.file), start, len), len, &mut visit);
        }
        ptx.into_iter().for_each(found);
    }

    fn sections(&self) -> Result<SectionTable<'_, FileHeader64<LE>, &ReadCache<F>>, Error> {
        Ok(FileHeader64::<LE>::parse(&self.cache)?.sections(LE, &self.cache)?)
    }

    fn header(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        Some(self.sections().ok()?.section_by_name(LE, name.as_bytes())?.1)
    }

    /// Where a section starts in the file, and its length, which is zero if there is none of that name.
    fn range(&self, name: &str) -> (u64, u64) {
        self.header(name).and_then(|section| section.file_range(LE)).unwrap_or_default()
    }

    /// It is empty if there is none of that name.
    fn section(&self, name: &str) -> Result<&[u8], Error> {
        Ok(self.header(name).map_or(Ok(&[][..]), |section| section.data(LE, &self.cache))?)
    }

    /// The strings of the dynamic section that have one of some tags.
    fn dynamic(&self, tags: &[u32]) -> Option<Vec<&[u8]>> {
        const LONGEST: u64 = 64 << 10;
        let sections = self.sections().ok()?;
        let (entries, strings) = sections.dynamic(LE, &self.cache).ok()??;
        let (start, len) = sections.section(strings).ok()?.file_range(LE)?;
        let wanted =
            entries.iter().filter(|it| it.tag32(LE).is_some_and(|tag| tags.contains(&tag)));
        // The whole table can be tens of megabytes.
        let string = |at: u64| {
            let bytes =
                self.cache.read_bytes_at(start.checked_add(at)?, len.checked_sub(at)?.min(LONGEST));
            Some(CStr::from_bytes_until_nul(bytes.ok()?).ok()?.to_bytes())
        };
        Some(wanted.filter_map(|entry| string(entry.d_val(LE))).collect())
    }
}
