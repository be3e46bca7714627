//! AMD code objects, offload bundles, and the host files that carry them.

use std::io::Cursor;
use std::time::Duration;

use evenbeat_backend_sim::{Arch, SimConfig, SimGpu};
use evenbeat_codeobj::kpack::Reference;
use evenbeat_codeobj::{CodeObject, HostFile, Target, image_len, select, targets};
use evenbeat_core::device::{Device, Launch, ModuleId, Queue, Setup};
use evenbeat_core::limits::QUEUES;

use crate::program::PROBE;

const OTHERS: [&[u8]; 2] = [
    include_bytes!("../../backend-common/conformance/code/probe.gfx942.hsaco"),
    include_bytes!("../../examples/graph/built/kernels.gfx90a.hsaco"),
];

/// All that an accepted object names must lie within what it says it has. Its kernels are
/// then started, as a server on the simulator would.
pub fn check(input: &[u8]) -> bool {
    let _ = image_len(|len| input.get(..len));
    let _ = Reference::read(|len| input.get(..len));
    let host = HostFile::parse(Cursor::new(input), "/nowhere/program".into());
    let is_host = host.and_then(|file| file.targets()).is_ok_and(|found| !found.is_empty());
    for target in targets(input).unwrap_or_default() {
        assert_eq!(target.to_string().parse::<Target>().as_ref(), Ok(&target));
    }
    let file = Arch::ALL.iter().find_map(|arch| select(input, &arch.target()).ok());
    let Some(Ok(code)) = file.as_deref().map(CodeObject::parse) else { return is_host };
    let segments = code.segments.iter().map(|segment| (segment.addr, segment.bytes.len() as u64));
    let globals = code.globals.iter().map(|global| (global.addr, global.len));
    let relocations = code.relocations.iter().map(|word| (word.addr, word.bytes.len() as u64));
    let descriptors = code.kernels.iter().map(|kernel| (kernel.descriptor_addr, 64));
    for (addr, len) in segments.chain(globals).chain(relocations).chain(descriptors) {
        assert!(addr + len <= code.memory_bytes);
    }
    for kernel in &code.kernels {
        let params = kernel.info.params.iter().chain(kernel.hidden.iter().map(|arg| &arg.param));
        params.for_each(|param| assert!(param.offset + param.size <= kernel.kernarg_bytes));
    }
    Arch::running(&[code.target]).is_some_and(|arch| start_kernels(arch, input))
}

/// Says whether the image could be loaded.
fn start_kernels(arch: Arch, image: &[u8]) -> bool {
    let setup = Setup { arena_bytes: Some(4096), ..Setup::default() };
    let mut gpu = SimGpu::open(&SimConfig { arch, ..SimConfig::default() }, &setup).unwrap();
    let module = ModuleId(0);
    let address = gpu.info().arena.addr.0.to_le_bytes();
    let Ok(info) = gpu.load(module, image) else { return false };
    let queues = (0..QUEUES as u8).map(Queue::Program);
    for ((kernel, info), queue) in (0..).zip(info.kernels).zip(queues) {
        let args = address.into_iter().cycle().take(info.argument_bytes()).collect();
        let plain = Launch::plain(module, kernel, [1; 3], [2, 1, 1], args);
        let launch = Launch { shared_bytes: 16, cooperative: kernel % 2 == 1, ..plain };
        let _ = gpu.launch(queue, &launch);
    }
    // Any load has ended by the first of these times.
    for micros in [1_000_000, 1_000_010] {
        gpu.advance(Duration::from_micros(micros));
    }
    true
}

/// Our own code objects: bare, bundled, compressed in each way, and in a host's file.
pub fn seeds() -> Vec<Vec<u8>> {
    let id = b"hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-";
    let fields = [1, 56 + id.len(), PROBE.len(), id.len()].map(usize::to_le_bytes).concat();
    let bundle = [b"__CLANG_OFFLOAD_BUNDLE__", &fields[..], id, PROBE].concat();
    let zlib = miniz_oxide::deflate::compress_to_vec_zlib(&bundle, 9);
    let mut zstd = Vec::with_capacity(zstd_safe::compress_bound(bundle.len()));
    zstd_safe::compress(&mut zstd, &bundle, 1).expect("it has room");
    let compressed =
        [(1, 1, &zstd), (2, 0, &zlib), (3, 1, &zstd)].map(|(version, method, data)| {
            let sizes = match version {
                1 => vec![bundle.len()],
                2 => vec![24 + data.len(), bundle.len()],
                _ => vec![32 + data.len(), 0, bundle.len(), 0],
            };
            let sizes = sizes.into_iter().flat_map(|size| (size as u32).to_le_bytes());
            let front = b"CCOB".iter().copied().chain([version, 0, method, 0]).chain(sizes);
            front.chain([0; 8]).chain(data.iter().copied()).collect::<Vec<_>>()
        });
    let bare = OTHERS.into_iter().chain([PROBE]).map(Vec::from);
    bare.chain([host_file(&compressed[1]), bundle]).chain(compressed).collect()
}

/// An ELF file whose first section holds a bundle, and whose second holds that section's name.
fn host_file(bundle: &[u8]) -> Vec<u8> {
    const NAME: &[u8] = b"\0.hip_fatbin\0";
    let header =
        [0x0001_0102_464c_457f, 0, 0x0001_003e_0001, 0, 0, 64, 64 << 32, 0x0002_0003_0040_0000];
    let section = |name, kind: usize, at, len| [kind << 32 | name, 0, 0, at, len, 0, 0, 0];
    let sections = [section(1, 1, 256 + NAME.len(), bundle.len()), section(0, 3, 256, NAME.len())];
    let words = [header, [0; 8]].into_iter().chain(sections).flatten();
    words.flat_map(usize::to_le_bytes).chain([NAME, bundle].concat()).collect()
}
