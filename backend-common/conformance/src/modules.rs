//! Loading and launching a program's kernels.

use evenbeat_core::device::{DeviceAddr, DeviceError, Launch, ModuleId, Param, Vendor};

use crate::harness::{Harness, PROGRAM};
use crate::probe::{self, Probe};

pub fn kernels_are_described(harness: &mut Harness<'_>) {
    let probe = harness.probe();
    assert_eq!(probe.info.kernels.len(), 6, "{:?}", probe.info);
    let (_, info) = probe.kernel("probe_places");
    let params = [(0, 1), (8, 8), (16, 2), (20, 4)].map(|(offset, size)| Param { offset, size });
    assert_eq!(info.params, params);
    assert_eq!((info.shared_bytes, info.calls_host), (0, false));
    assert!(info.registers > 0 && info.max_block_threads > 128, "{info:?}");
    let (_, count) = probe.kernel("probe_count");
    assert_eq!((count.params.len(), count.max_block_threads), (0, 128));
}

pub fn launches_get_their_shape_and_arguments(harness: &mut Harness<'_>) {
    let probe = harness.probe();
    let grid = [3, 2, 4];
    let block = [7, 5, 3];
    let threads = 24 * 105;
    let out = harness.allocate(8 * threads + 8);
    let launch = probe.launch("probe_places", &[0x11, out.0, 0x3322, 0x7766_5544]);
    harness.launch(PROGRAM, &Launch { grid, block, ..launch });
    harness.finish(PROGRAM);
    let words = (0..threads).map(|thread| 0x7766_5544_0033_2211 + thread).chain([0]);
    harness.expect(out, &Vec::from_iter(words.flat_map(u64::to_le_bytes)), "each thread's word");

    if harness.device().info().vendor == Vendor::Amd {
        let launch = probe.launch("probe_count", &[]);
        let short = Launch { grid: [3, 2, 1], block: [32, 4, 1], short_by: [5, 1, 0], ..launch };
        harness.launch(PROGRAM, &short);
        harness.finish(PROGRAM);
        harness.expect(counter(&probe), &u32::to_le_bytes(41 + 91 * 7), "a short grid's threads");
    }
}

pub fn a_block_may_have_all_the_shared_memory(harness: &mut Harness<'_>) {
    let probe = harness.probe();
    let addr = harness.allocate(1024);
    let bytes = harness.write_random(addr, 1024);
    let shared_bytes = harness.device().info().block_shared_bytes;
    let launch = probe.launch("probe_reverse", &[addr.0, (shared_bytes / 4).into()]);
    harness.launch(PROGRAM, &Launch { block: [256, 1, 1], shared_bytes, ..launch });
    harness.finish(PROGRAM);
    harness.expect(addr, &Vec::from_iter(bytes.rchunks(4).flatten().copied()), "reversed words");
}

pub fn each_module_has_its_own_variables(harness: &mut Harness<'_>) {
    let probes = [7, 3].map(|id| Probe::load(harness.device(), ModuleId(id)));
    harness.write(counter(&probes[1]), &1000u32.to_le_bytes());
    for (probe, threads, expected) in [(&probes[0], 100, 141u32), (&probes[1], 5, 1005)] {
        harness.launch(
            PROGRAM,
            &Launch { block: [threads, 1, 1], ..probe.launch("probe_count", &[]) },
        );
        harness.finish(PROGRAM);
        harness.expect(counter(probe), &expected.to_le_bytes(), "a module's counter");
    }
}

pub fn a_module_that_is_loaded_again_starts_afresh(harness: &mut Harness<'_>) {
    for id in (1..4).map(ModuleId) {
        let probe = Probe::load(harness.device(), id);
        assert!(probe.info.has_state);
        harness.launch(PROGRAM, &Launch { block: [5, 1, 1], ..probe.launch("probe_count", &[]) });
        harness.finish(PROGRAM);
        harness.expect(counter(&probe), &46_u32.to_le_bytes(), "a module's counter");
        assert_eq!(harness.device().unload(id), Ok(()));
        assert!(matches!(harness.device().unload(id), Err(DeviceError::Refused(_))));
    }
}

pub fn cooperative_blocks_meet(harness: &mut Harness<'_>) {
    let probe = harness.probe();
    let arrived = harness.allocate(8);
    let info = harness.device().info().clone();
    // A GPU that takes no cooperative launches must still run the one block that needs none.
    let cooperative = info.cooperative;
    let blocks = if info.cooperative { info.compute_units } else { 1 };
    let launch = probe.launch("probe_meet", &[arrived.0]);
    harness.launch(PROGRAM, &Launch { grid: [blocks, 1, 1], cooperative, ..launch });
    harness.finish(PROGRAM);
    assert_eq!(harness.read_word(arrived), blocks.into());
}

pub fn bad_images_are_refused(harness: &mut Harness<'_>) {
    let image = probe::image(harness.device().info());
    let noise = harness.bytes(4096);
    let images = [&[][..], &noise, b"\x7fELF", &image[..image.len() / 2], b".version 7.0 nonsense"];
    for (id, bad) in (1..).zip(images) {
        let result = harness.device().load(ModuleId(id), bad);
        let is_refused =
            matches!(result, Err(DeviceError::Refused(_) | DeviceError::NotLoaded(..)));
        assert!(is_refused, "image {id} gave {result:?}");
    }
    launches_get_their_shape_and_arguments(harness);
}

fn counter(probe: &Probe) -> DeviceAddr {
    let global = probe.info.globals.iter().find(|global| global.name == "probe_counter");
    let extent = global.expect("the module's variable").extent;
    assert_eq!(extent.len, 4);
    extent.addr
}
