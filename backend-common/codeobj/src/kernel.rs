//! A kernel's metadata and descriptor.

use std::collections::HashSet;

use evenbeat_core::device::{AmdArchitecture, AmdKernel, KernelInfo, Param};
use evenbeat_core::limits::ARGUMENT_BYTES;
use serde::Deserialize;

use crate::{Error, Target};

/// A kernel of a code object. All its arguments lie within [`kernarg_bytes`](Self::kernarg_bytes).
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What a program is told about it.
    pub info: KernelInfo,
    /// The arguments that the runtime fills in.
    pub hidden: Vec<HiddenArg>,
    /// The size of its explicit and hidden arguments together.
    pub kernarg_bytes: u32,
    /// The alignment of its arguments.
    pub kernarg_align: u32,
    /// Threads in a wave.
    pub wave_size: u32,
    /// Whether its stack may outgrow [`KernelInfo::private_bytes`], through recursion or pointers.
    pub dynamic_stack: bool,
    /// The symbol of its descriptor.
    pub symbol: String,
    /// Where its descriptor lies in the code object.
    pub descriptor_addr: u64,
    /// Its descriptor.
    pub descriptor: Descriptor,
}

/// An argument that the runtime fills in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HiddenArg {
    /// Its `.value_kind`, such as `hidden_block_count_x`.
    pub kind: String,
    /// Where it lies.
    pub param: Param,
}

/// What the GPU reads to start a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// The shared memory that the kernel declares.
    pub shared_bytes: u32,
    /// Private memory of each thread.
    pub private_bytes: u32,
    /// The size of the arguments. Older compilers leave it zero.
    pub kernarg_bytes: u32,
    /// From the descriptor to the first instruction.
    pub entry_offset: i64,
    /// `COMPUTE_PGM_RSRC1`: register counts and float modes.
    pub rsrc1: u32,
    /// `COMPUTE_PGM_RSRC2`: the registers that the hardware fills.
    pub rsrc2: u32,
    /// `COMPUTE_PGM_RSRC3`.
    pub rsrc3: u32,
    /// The registers that the command processor fills, and other flags.
    pub properties: u16,
    /// The words of the arguments that are loaded into registers: the count in the low 7 bits and
    /// the first above them.
    pub preload: u16,
}

impl Descriptor {
    /// Its size in memory.
    pub const BYTES: usize = 64;

    /// Reads a descriptor.
    pub fn new(bytes: &[u8; Self::BYTES]) -> Self {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        Self {
            shared_bytes: word(0),
            private_bytes: word(4),
            kernarg_bytes: word(8),
            entry_offset: i64::from(word(20) as i32) << 32 | i64::from(word(16)),
            rsrc3: word(44),
            rsrc1: word(48),
            rsrc2: word(52),
            properties: word(56) as u16,
            preload: (word(56) >> 16) as u16,
        }
    }
}

/// Room for the hidden arguments behind the longest list of explicit ones.
const MAX_KERNARG_BYTES: u32 = ARGUMENT_BYTES as u32 + 1024;

/// Reads the MessagePack notes. `descriptor` finds the address and contents of one by its symbol.
pub(crate) fn from_metadata(
    notes: &[&[u8]],
    target: &Target,
    mut descriptor: impl FnMut(&str) -> Result<(u64, Descriptor), Error>,
) -> Result<Vec<Kernel>, Error> {
    let mut merged = Err(Error::malformed("it has no metadata"));
    for note in notes {
        match (&mut merged, Metadata::decode(note)) {
            (Err(_), first) => merged = first,
            (Ok(merged), Ok(next)) => merged.add(next),
            (Ok(_), Err(_)) => {}
        }
    }
    let mut entries = merged?.kernels.unwrap_or_default();
    // Each object that has a template's kernel describes it, and the runtime goes by the last.
    let mut names = HashSet::new();
    entries.reverse();
    entries.retain(|entry| names.insert(entry.name.clone()));
    // Constructors and destructors are described too, but only the kernels that call them are exported.
    entries.retain(|entry| {
        entry.kind.as_deref().is_none_or(|kind| kind == "normal")
            || entry.name.starts_with("amdgcn.device.")
    });
    let architecture = target.architecture();
    let kernel = |entry: KernelEntry| {
        let (addr, descriptor) = descriptor(&entry.symbol)?;
        entry.into_kernel(addr, descriptor, architecture)
    };
    entries.into_iter().rev().map(kernel).collect()
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.version")]
    version: Option<Vec<u64>>,
    #[serde(rename = "amdhsa.printf")]
    formats: Option<Vec<String>>,
    #[serde(rename = "amdhsa.kernels")]
    kernels: Option<Vec<KernelEntry>>,
}

impl Metadata {
    fn decode(note: &[u8]) -> Result<Self, Error> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(note);
        reader.set_max_depth(16);
        Self::deserialize(&mut reader).map_err(Error::malformed)
    }

    /// comgr passes over a note of another version, or with other formats for `printf`. So the runtime
    /// does not know that note's kernels.
    fn add(&mut self, next: Self) {
        match (&self.formats, next.formats) {
            (Some(ours), Some(theirs)) if *ours != theirs => return,
            (None, theirs) => self.formats = theirs,
            _ => {}
        }
        if let Some((ours, theirs)) = self.kernels.as_mut().zip(next.kernels)
            && next.version.is_some()
            && next.version == self.version
        {
            ours.extend(theirs);
        }
    }
}

#[derive(Deserialize)]
struct KernelEntry {
    #[serde(rename = ".name")]
    name: String,
    #[serde(rename = ".symbol")]
    symbol: String,
    #[serde(rename = ".kind")]
    kind: Option<String>,
    #[serde(rename = ".args", default)]
    args: Vec<ArgEntry>,
    #[serde(rename = ".kernarg_segment_size")]
    kernarg_bytes: u32,
    #[serde(rename = ".kernarg_segment_align")]
    kernarg_align: u32,
    #[serde(rename = ".max_flat_workgroup_size")]
    max_block_threads: u32,
    #[serde(rename = ".wavefront_size")]
    wave_size: u32,
    #[serde(rename = ".vgpr_count")]
    registers: u32,
    #[serde(rename = ".sgpr_count", default)]
    scalar_registers: u32,
    #[serde(rename = ".group_segment_fixed_size")]
    shared_bytes: Option<u32>,
    #[serde(rename = ".private_segment_fixed_size")]
    private_bytes: Option<u32>,
    #[serde(rename = ".uses_dynamic_stack", default)]
    dynamic_stack: bool,
    #[serde(rename = ".uniform_work_group_size", default)]
    whole_blocks: u32,
}

#[derive(Deserialize)]
struct ArgEntry {
    #[serde(rename = ".offset")]
    offset: u32,
    #[serde(rename = ".size")]
    size: u32,
    #[serde(rename = ".value_kind")]
    kind: String,
}

impl KernelEntry {
    /// The GPU hands out registers by the descriptor, and HIP counts those of the metadata.
    fn needs(&self, rsrc1: u32, architecture: AmdArchitecture) -> AmdKernel {
        const WHOLE_PAIR: u32 = 1 << 29;
        let AmdArchitecture { major, minor, stepping } = architecture;
        let granule = match (major, minor, stepping) {
            (9, 0, 10) | (9, 4.., _) => 8,
            (12, 5, _) => 16,
            _ if self.wave_size == 32 => 8,
            _ => 4,
        };
        AmdKernel {
            wave_size: self.wave_size,
            vector_registers: self.registers.max(((rsrc1 & 0x3f) + 1) * granule),
            scalar_registers: self.scalar_registers.max(((rsrc1 >> 6 & 0xf) + 1) * 8),
            keeps_to_one_cu: (10..=12).contains(&major)
                && (major, minor) != (12, 5)
                && rsrc1 & WHOLE_PAIR == 0,
        }
    }

    fn into_kernel(
        self,
        descriptor_addr: u64,
        descriptor: Descriptor,
        architecture: AmdArchitecture,
    ) -> Result<Kernel, Error> {
        let amd = self.needs(descriptor.rsrc1, architecture);
        // Kernels in assembly may declare less than their arguments take, and the runtime accepts that.
        let ends = self.args.iter().map(|arg| arg.offset.saturating_add(arg.size));
        let kernarg_bytes = ends.fold(self.kernarg_bytes, u32::max);
        if kernarg_bytes > MAX_KERNARG_BYTES {
            let what = format!("a kernel with {kernarg_bytes} bytes of arguments");
            return Err(Error::Unsupported(what));
        }
        let mut params = Vec::new();
        let mut hidden = Vec::new();
        let mut pointers = Vec::new();
        for ArgEntry { offset, size, kind } in self.args {
            if kind.starts_with("hidden_") {
                hidden.push(HiddenArg { kind, param: Param { offset, size } });
            } else {
                params.push(Param { offset, size });
                pointers.extend((kind == "global_buffer").then_some(offset));
            }
        }
        let to_host = ["hidden_hostcall_buffer", "hidden_printf_buffer"];
        let info = KernelInfo {
            name: self.name,
            params,
            pointers,
            max_block_threads: self.max_block_threads,
            // Assembly may state these in only one place, and HIP launches by the metadata.
            shared_bytes: self.shared_bytes.unwrap_or(descriptor.shared_bytes),
            private_bytes: self.private_bytes.unwrap_or(descriptor.private_bytes),
            registers: self.registers,
            calls_host: hidden.iter().any(|arg| to_host.contains(&arg.kind.as_str())),
            loses_text: hidden.iter().any(|arg| arg.kind == "hidden_printf_buffer"),
            whole_blocks: self.whole_blocks != 0,
            amd,
            nvidia: Default::default(),
        };
        Ok(Kernel {
            info,
            hidden,
            kernarg_bytes,
            kernarg_align: self.kernarg_align,
            wave_size: self.wave_size,
            dynamic_stack: self.dynamic_stack,
            symbol: self.symbol,
            descriptor_addr,
            descriptor,
        })
    }
}
