//! Reads what clang writes, whole and damaged.

use std::process::Command;
use std::sync::LazyLock;

use evenbeat_codeobj::{
    CodeObject, Error, RelocationValue, Target, host_targets, image_len, select, targets,
};
use evenbeat_core::device::Param;
use evenbeat_core::limits::BUNDLE_BYTES;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const SOURCE: &str = r#"
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, void*);
extern "C" {
__attribute__((device)) int table[5] = {1, 2, 3, 4, 5};
__attribute__((device)) int* third = table + 2;
__attribute__((global)) void scale(char by, double* values) {
    __attribute__((shared)) volatile int tile[8];
    tile[by] = *third;
    *values = tile[0] + __builtin_amdgcn_workgroup_size_x();
}
}"#;
const SEED: u64 = 0x5eed;

fn clang(flags: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("k.hip"), SOURCE).unwrap();
    let status = Command::new("clang++-19")
        .args("-x hip -nogpulib -nogpuinc -O1 k.hip -o out".split(' ').chain(flags.split(' ')))
        .current_dir(&dir)
        .status()
        .expect("these tests need clang-19, clang-tools-19 and lld-19");
    assert!(status.success());
    std::fs::read(dir.path().join("out")).unwrap()
}

const THREE: &str =
    "--offload-arch=gfx90a:xnack+ --offload-arch=gfx90a:xnack- --offload-arch=gfx942";
static BUNDLE: LazyLock<Vec<u8>> = LazyLock::new(|| clang(&format!("--cuda-device-only {THREE}")));

fn target(id: &str) -> Target {
    id.parse().unwrap()
}

fn compress(version: u16, method: u16, stated_len: usize) -> Vec<u8> {
    let data = match method {
        0 => miniz_oxide::deflate::compress_to_vec_zlib(&BUNDLE, 1),
        _ => {
            let mut frame = Vec::with_capacity(zstd_safe::compress_bound(BUNDLE.len()));
            zstd_safe::compress(&mut frame, &BUNDLE, 1).unwrap();
            frame
        }
    };
    let sizes = match version {
        1 => (stated_len as u32).to_le_bytes().to_vec(),
        2 => [data.len() as u32 + 24, stated_len as u32].map(u32::to_le_bytes).concat(),
        _ => [data.len() as u64 + 32, stated_len as u64].map(u64::to_le_bytes).concat(),
    };
    [b"CCOB", &version.to_le_bytes()[..], &method.to_le_bytes(), &sizes, &[0; 8], &data].concat()
}

#[test]
fn reads_each_version() {
    for version in 4..=6 {
        let file = clang(&format!(
            "--cuda-device-only --no-gpu-bundle-output --offload-arch=gfx90a:sramecc+ \
             -Wno-everything \
             -mcode-object-version={version}"
        ));
        let code = CodeObject::parse(&file).unwrap();
        assert_eq!((code.version, &code.target), (version, &target("gfx90a:sramecc+")));
        let [kernel] = &code.kernels[..] else { panic!("expected one kernel") };
        assert_eq!((kernel.info.name.as_str(), kernel.info.shared_bytes), ("scale", 32));
        assert_eq!(
            kernel.info.params,
            [Param { offset: 0, size: 1 }, Param { offset: 8, size: 8 }]
        );
        let global = |name: &str| code.globals.iter().find(|global| global.name == name).unwrap();
        assert_eq!(global("table").len, 20);
        let pointer = code.relocations.iter().find(|r| r.addr == global("third").addr).unwrap();
        assert_eq!(pointer.value, RelocationValue::Address(global("table").addr + 8));
        assert_eq!(image_len(|len| file.get(..len)), Ok(file.len()));
    }
}

#[test]
fn selects_by_processor_and_features() {
    for (gpu, expected) in [
        ("gfx90a:sramecc+:xnack-", "gfx90a:xnack-"),
        ("gfx90a:xnack+", "gfx90a:xnack+"),
        ("amdgcn-amd-amdhsa--gfx942:xnack-", "gfx942"),
    ] {
        let code = select(&BUNDLE, &target(gpu)).unwrap();
        assert_eq!(CodeObject::parse(&code).unwrap().target, target(expected));
    }
    assert_eq!(
        select(&BUNDLE, &target("gfx1100")).unwrap_err().to_string(),
        "the image has no code for gfx1100; it has [gfx90a:xnack+, gfx90a:xnack-, gfx942]"
    );
    assert!(target("gfx9-4-generic").runs_on(&target("gfx942:xnack-")));
    assert!(!target("gfx9-generic").runs_on(&target("gfx90a")));
}

#[test]
fn expands_every_kind_of_compressed_bundle() {
    let by_clang = clang(&format!("--cuda-device-only --offload-compress {THREE}"));
    let ours = [(1, 1), (2, 0), (2, 1), (3, 0), (3, 1)].map(|(v, m)| compress(v, m, BUNDLE.len()));
    for image in ours.iter().chain([&by_clang, &BUNDLE]) {
        assert_eq!(targets(image).unwrap().len(), 3);
        CodeObject::parse(&select(image, &target("gfx942")).unwrap()).unwrap();
        assert_eq!(image_len(|len| image.get(..len)), Ok(image.len()));
    }
    assert!(matches!(targets(&compress(3, 1, BUNDLE_BYTES as usize)), Err(Error::Malformed(_))));
    assert_eq!(targets(&compress(3, 1, BUNDLE_BYTES as usize + 1)), Err(Error::BundleTooLarge));
    for method in [0, 1] {
        let mut cut = compress(3, method, BUNDLE.len());
        cut.truncate(cut.len() / 2);
        assert!(matches!(select(&cut, &target("gfx942")), Err(Error::Malformed(_))));
    }
    assert!(matches!(targets(&compress(3, 1, 100)), Err(Error::Malformed(_))));
}

#[test]
fn a_huge_window_is_refused_before_anything_expands() {
    let one_terabyte = [&[0x00, 0xf0][..], &[0xe0, 0, 0, 0, 0, 0, 1, 0, 0]];
    for header in one_terabyte {
        let run = [0x02, 0x00, 0x10, 0];
        let frame = [&[0x28, 0xb5, 0x2f, 0xfd], header, &run.repeat(100)].concat();
        let image = [&b"CCOB\x01\x00\x01\x00\x10\x00\x00\x00"[..], &[0; 8], &frame].concat();
        assert!(matches!(
            evenbeat_codeobj::targets(&image),
            Err(evenbeat_codeobj::Error::Malformed(_))
        ));
    }
}

#[test]
fn lists_the_targets_of_a_host_file() {
    let host = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&host, clang(&format!("-c {THREE}"))).unwrap();
    let found = host_targets(host.path()).unwrap();
    assert_eq!(found, ["gfx90a:xnack+", "gfx90a:xnack-", "gfx942"].map(target));
    assert_eq!(host_targets(&std::env::current_exe().unwrap()), Ok(Vec::new()));
}

/// Three objects in one, each with a kernel of its own and one that they share.
static LINKED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    for name in ["a", "b", "c"] {
        let kernel = |name| format!("kernel void {name}(global int* p, long n) {{ *p = n; }}\n");
        let source = kernel(name) + "__attribute__((weak)) " + &kernel("shared");
        std::fs::write(dir.path().join(format!("{name}.cl")), source).unwrap();
    }
    let flags = "-target amdgcn-amd-amdhsa -mcpu=gfx942 -nogpulib -O1 a.cl b.cl c.cl -o out";
    let status = Command::new("clang-19").args(flags.split(' ')).current_dir(&dir).status();
    assert!(status.unwrap().success());
    std::fs::read(dir.path().join("out")).unwrap()
});

/// That, with another byte after the `nth` place where some occur.
fn patched(after: &[u8], nth: usize, byte: u8) -> Vec<u8> {
    let mut file = LINKED.clone();
    let at = memchr::memmem::find_iter(&file, after).nth(nth).unwrap();
    file[at + after.len()] = byte;
    file
}

#[test]
fn notes_are_merged_as_comgr_merges_them() {
    let names = |file: &[u8]| {
        let code = CodeObject::parse(file).unwrap();
        assert!(!code.has_state);
        Vec::from_iter(code.kernels.into_iter().map(|kernel| kernel.info.name)).join(" ")
    };
    assert_eq!(names(&LINKED), "a b c shared");
    assert_eq!(names(&patched(b"amdhsa.version\x92\x01", 1, 0)), "a c shared");
    assert_eq!(names(&patched(b"amdhsa.version\x92\x01", 0, 0)), "a shared");
    assert_eq!(names(&patched(b"amdhsa.kernels", 0, 0xc1)), "b c shared");

    let mut no_segment = LINKED.clone();
    let segments = no_segment[64..].chunks_mut(56).take(LINKED[56].into());
    segments.filter(|header| header[..4] == [4, 0, 0, 0]).for_each(|header| header[0] = 0);
    assert_eq!(names(&no_segment), "a b c shared");
}

#[test]
fn arguments_may_end_past_their_declared_size() {
    let key = b".kernarg_segment_size";
    let at = memchr::memmem::find(&LINKED, key).unwrap() + key.len();
    // The size has one byte, or two behind a marker.
    let mut file = LINKED.clone();
    let size: &[u8] = if file[at] == 0xcd { &[0xcd, 0, 12] } else { &[12] };
    file[at..at + size.len()].copy_from_slice(size);
    let kernel = CodeObject::parse(&file).unwrap().kernels.remove(0);
    assert_eq!(kernel.info.params[1], Param { offset: 8, size: 8 });
    let ends = kernel.hidden.iter().map(|arg| arg.param.offset + arg.param.size);
    assert_eq!(kernel.kernarg_bytes, ends.fold(16, u32::max));
}

#[test]
fn a_kernel_in_assembly_has_the_memory_of_its_metadata_and_the_registers_of_its_descriptor() {
    let source = "
        .globl k
        .p2align 8
        k: s_endpgm
        .rodata
        .p2align 6
        .amdhsa_kernel k
        .amdhsa_next_free_vgpr 456
        .amdhsa_next_free_sgpr 96
        .amdhsa_accum_offset 256
        .end_amdhsa_kernel
        .amdgpu_metadata
        { amdhsa.version: [1, 0], amdhsa.kernels: [{ .name: k, .symbol: k.kd, .sgpr_count: 96,
          .vgpr_count: 252, .kernarg_segment_size: 0, .kernarg_segment_align: 8, .wavefront_size: 64,
          .group_segment_fixed_size: 4096, .private_segment_fixed_size: 16,
          .max_flat_workgroup_size: 256 }] }
        .end_amdgpu_metadata\n";
    for processor in ["gfx942", "gfx9-4-generic"] {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("k.s"), source).unwrap();
        let flags = "-target amdgcn-amd-amdhsa -mcpu=gfx942 -mcode-object-version=6 -w k.s -o out";
        let status = Command::new("clang-19").args(flags.split(' ')).current_dir(&dir).status();
        assert!(status.unwrap().success());
        let mut file = std::fs::read(dir.path().join("out")).unwrap();
        // This clang does not know the generic target, whose number begins the header's flags.
        if processor != "gfx942" {
            file[48] = 0x5f;
        }
        let code = CodeObject::parse(&file).unwrap();
        let info = &code.kernels[0].info;
        assert_eq!(code.target, target(processor));
        assert_eq!([info.shared_bytes, info.private_bytes, info.registers], [4096, 16, 252]);
        assert_eq!([info.amd.vector_registers, info.amd.scalar_registers], [456, 104]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(SEED),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_a_consistent_object(
        kind in 0..5usize,
        damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..24),
    ) {
        static IMAGES: LazyLock<[Vec<u8>; 5]> = LazyLock::new(|| {
            let bare = select(&BUNDLE, &target("gfx942")).unwrap().into_owned();
            let [zstd, zlib] = [1, 0].map(|method| compress(1, method, BUNDLE.len()));
            [bare, BUNDLE.clone(), zstd, zlib, LINKED.clone()]
        });
        let mut image = IMAGES[kind].clone();
        for (at, byte) in damage {
            *at.get_mut(&mut image) = byte;
        }
        let _ = image_len(|len| image.get(..len));
        let file = select(&image, &target("gfx942")).unwrap_or_default();
        if let Ok(code) = CodeObject::parse(&file) {
            let ends = code.segments.iter().map(|s| s.addr + s.bytes.len() as u64)
                .chain(code.globals.iter().map(|g| g.addr + g.len))
                .chain(code.relocations.iter().map(|r| r.addr + r.bytes.len() as u64));
            prop_assert!(ends.max() <= Some(code.memory_bytes), "seed {SEED:#x}");
        }
    }
}
