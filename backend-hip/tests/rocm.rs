//! The back end on AMD's own HIP runtime, with the simulator for a GPU.

use std::process::Output;

use evenbeat_backend_hip::{ENVIRONMENT, open};
use evenbeat_core::device::{AmdInfo, Builtin, DeviceError, Fence, Queue, Setup};
use evenbeat_core::self_test::{HOST_BYTES, PRIVATE_BYTES, self_test};
use evenbeat_hsa_sim::Rocm;

/// Its HIP cannot load the shipped code, which is of a later format, so this goes through its hipRTC.
#[test]
fn rocm_5_describes_the_gpu_and_gives_the_known_answers() {
    passes_on(&Rocm::five(), || {
        let private_bytes = PRIVATE_BYTES;
        let host_buffers = vec![HOST_BYTES];
        let setup = Setup { private_bytes, host_buffers, is_direct: true, ..small(Some(3)) };
        let mut device = open(0, &setup).unwrap();
        let info = device.info();
        assert_eq!((&*info.name, &*info.arch), ("Simulated GPU", "gfx90a:sramecc+:xnack-"));
        assert_eq!((info.compute_units, info.reserved_units), (Rocm::UNITS - 3 - 1, 3));
        assert_eq!((info.unit_threads, info.unit_shared_bytes), (2048, 64 << 10));
        assert!(!info.cooperative);
        let own = [AmdInfo::ALL_UNITS, 10_005, AmdInfo::DIES].map(|it| info.amd.attribute(it));
        assert_eq!(own, [Some(Rocm::UNITS), None, None]);
        assert_eq!(self_test(&mut *device), Ok(()));
    });
}

/// The worker follows its launches with fences, and only those let ROCm 5 forget them.
#[test]
fn launches_do_not_pile_up_in_hips_streams() {
    passes_on(&Rocm::five(), || {
        let mut device = open(0, &Setup { is_direct: true, fences: 1, ..small(Some(0)) }).unwrap();
        let mut heap_after = |launches| {
            for _ in 0..launches / 100 {
                (0..100).for_each(|_| device.builtin(Queue::Program(1), &Builtin::NoOp).unwrap());
                device.signal(Queue::Program(1), Fence(0)).unwrap();
                while !device.reached(Fence(0)).unwrap() {
                    std::thread::yield_now();
                }
            }
            // SAFETY: it only reads the allocator's counters.
            unsafe { libc::mallinfo2() }.uordblks
        };
        let early = heap_after(5_000);
        let late = heap_after(20_000);
        // Each would keep 650 bytes.
        assert!(late < early + 20_000 * 300, "from {early} to {late} bytes");
    });
}

#[test]
fn the_built_code_matches_its_source() {
    let mut check = std::process::Command::new("../kernels/build.sh");
    check.args(["--check", "src/hsa/hostcalls.hip", "code"]);
    let output = check.args(["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]).output().unwrap();
    assert!(output.status.success(), "{}", text(&output));
}

#[test]
fn the_kernel_that_answers_printf_counts_as_snprintf_does() {
    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/length");
    for command in
        [&["clang++-19", "tests/length.cpp", "-o", program][..], &[program, "1", "30000"]]
    {
        let output = std::process::Command::new(command[0]).args(&command[1..]).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
    }
}

#[test]
fn a_missing_gpu_is_unavailable() {
    passes_on(&Rocm::five(), || {
        let expected = DeviceError::Unavailable("there is no AMD GPU 1; ROCm finds 1".into());
        assert_eq!(open(1, &small(None)).err(), Some(expected));
    });
}

#[test]
fn variables_that_break_the_schedule_are_refused() {
    let rocm = Rocm::five();
    for name in ["AMD_SERIALIZE_KERNEL", "HSA_CU_MASK"] {
        let Some(mut command) = rocm.rerun() else {
            return println!("{}", open(0, &small(None)).err().unwrap());
        };
        let output = command.env(name, "3").output().unwrap();
        assert!(text(&output).contains(&format!("unset {name}")), "{}", text(&output));
    }
}

/// With `hip-sys` the runtime is the one that was linked, which is the system's.
#[cfg(not(feature = "hip-sys"))]
mod rocm_6 {
    use std::collections::{BTreeMap, BTreeSet};
    use std::os::unix::process::ExitStatusExt;

    use evenbeat_conformance::{CHECKS, Probe, Size};
    use evenbeat_core::device::{Direction, Dma, GpuId, HostBuffer, Launch, ModuleId};
    use evenbeat_core::limits::QUEUES;

    use super::*;

    const SEED: u64 = 1;

    #[test]
    fn conforms_on_hsas_queues() {
        passes_on(&Rocm::six("gfx942"), || run_harmless(false));
    }

    #[test]
    fn conforms_on_hips_streams() {
        passes_on(&Rocm::six("gfx90a"), || run_harmless(true));
    }

    /// Each launch is of one wave, whose threads all hold their blocks at once.
    #[test]
    fn malloc_has_a_heap_of_128_mib_and_what_is_freed_joins_up() {
        let rocm = Rocm::six("gfx90a");
        passes_on(&rocm, || {
            let code = std::fs::read(rocm.compile("../tests/rocm/runtime_work.hip")).unwrap();
            let mut device = open(0, &Setup { host_buffers: vec![4], ..small(None) }).unwrap();
            let kernels = device.load(ModuleId(0), &code).unwrap().kernels;
            let kernel = kernels.iter().position(|it| it.name == "allocate").unwrap() as u32;
            let passed = device.info().arena.addr;
            let mut so_far = 0;
            for (threads, unit, fit) in [
                (64, 5000, 64),
                (10, 2 << 20, 10),
                (1, 110 << 20, 1),
                (2, 50 << 20, 1),
                (1, 1 << 40, 0),
            ] {
                let args = [passed.0, unit].map(u64::to_le_bytes).concat().into();
                let launch = Launch::plain(ModuleId(0), kernel, [1; 3], [threads, 1, 1], args);
                device.launch(Queue::Program(0), &launch).unwrap();
                let count = Dma::new(Direction::Down, HostBuffer(0), passed, 4);
                device.dma(Queue::Program(0), count).unwrap();
                device.drain().unwrap();
                so_far += fit;
                assert_eq!(device.host_buffer(HostBuffer(0)), u32::to_le_bytes(so_far), "{unit}");
            }
        });
    }

    #[test]
    fn hiprtc_builds_kernels_that_give_the_known_answers() {
        assert!(evenbeat_kernels::amd_code("gfx940").is_none());
        passes_on(&Rocm::six("gfx940"), || run_check("the_self_test_passes_and_cleans_up"));
    }

    /// ROCm gives no error for a fault. It aborts the process.
    #[test]
    fn each_fault_ends_the_process() {
        const CHECK_VARIABLE: &str = "CONFORMANCE_CHECK";
        let rocm = Rocm::six("gfx90a");
        for (name, cause, kernel) in [
            ("a_bad_address_faults", "Memory access fault", "probe_places"),
            ("a_trap_faults", "Exception", "probe_trap"),
            ("copy_in_traps_on_an_older_tag", "Exception", "evenbeat_copy_in"),
            ("copy_in_traps_on_a_newer_tag", "Exception", "evenbeat_copy_in"),
            ("seal_traps_on_an_older_tag", "Exception", "evenbeat_seal"),
        ] {
            let Some(mut command) = rocm.rerun() else {
                return run_check(&std::env::var(CHECK_VARIABLE).unwrap());
            };
            let output = command.env(CHECK_VARIABLE, name).output().unwrap();
            assert_eq!(output.status.signal(), Some(6), "{name}: {}", text(&output));
            let words = format!("{cause} on the simulated GPU: kernel {kernel},");
            assert!(text(&output).contains(&words), "{name}: {}", text(&output));
        }
    }

    #[test]
    fn closing_does_not_wait_for_an_endless_kernel() {
        let name = "closing_does_not_wait_for_an_endless_kernel";
        passes_on(&Rocm::six("gfx90a"), || run_check(name));
    }

    #[test]
    fn each_queue_has_a_hardware_queue_on_its_own_side_of_the_gpu() {
        let rocm = Rocm::six("gfx942");
        let ran = passes_on(&rocm, || {
            let mut device = open(0, &small(Some(1))).unwrap();
            let info = device.info();
            assert_eq!((info.compute_units, info.reserved_units), (Rocm::UNITS - 8 - 8, 8));
            assert_eq!(
                (info.arena.addr, &*info.arch),
                (GpuId(0).arena_room().addr, "gfx942:sramecc+:xnack-")
            );
            let probe = Probe::load(&mut *device, ModuleId(0));
            for queue in (0..QUEUES as u8).map(Queue::Program).filter(|&it| it != Queue::COPIES) {
                device.launch(queue, &probe.launch("probe_count", &[])).unwrap();
            }
            device.drain().unwrap();
        });
        if ran {
            // Opening has used every queue, and the one that answers calls on the host.
            let mut queues = BTreeMap::<_, BTreeSet<_>>::new();
            for dispatch in rocm.dispatches() {
                queues.entry(dispatch.units).or_default().insert(dispatch.queue);
                assert!(dispatch.kernel != "probe_count" || dispatch.units == 0x00ff_ffff);
            }
            let counts = Vec::from_iter(queues.iter().map(|(&units, ids)| (units, ids.len())));
            assert_eq!(
                counts,
                [(0x00ff_ffff, QUEUES - 1), (0xff00_0000, Queue::PIPELINES + 1), (!0, 1)]
            );
        }
    }

    #[test]
    fn a_cooperative_grid_must_fit_the_programs_units() {
        passes_on(&Rocm::six("gfx942"), || {
            let mut device = open(0, &small(None)).unwrap();
            let info = device.info().clone();
            let probe = Probe::load(&mut *device, ModuleId(0));
            // A block that takes all the shared memory has a unit to itself.
            let launch = |blocks| Launch {
                grid: [blocks, 1, 1],
                shared_bytes: info.block_shared_bytes,
                cooperative: true,
                ..probe.launch("probe_count", &[])
            };
            assert_eq!(device.launch(Queue::Program(0), &launch(24)), Ok(()));
            let refusal =
                DeviceError::Refused("a cooperative grid has 25 blocks, and 24 fit".into());
            assert_eq!(device.launch(Queue::Program(0), &launch(25)), Err(refusal));
        });
    }

    fn run_check(name: &str) {
        let check = CHECKS.iter().find(|check| check.name == name).unwrap();
        check.run_boxed(|setup| open(0, setup), Size::Small, SEED);
    }

    /// Runs them all on one of the two drivers.
    fn run_harmless(is_direct: bool) {
        for check in CHECKS.iter().filter(|check| !check.needs_own_process) {
            check.run_boxed(|it| open(0, &Setup { is_direct, ..it.clone() }), Size::Small, SEED);
        }
    }
}

fn passes_on(rocm: &Rocm, body: impl FnOnce()) -> bool {
    rocm.isolate(ENVIRONMENT, body)
}

fn small(reserved_units: Option<u32>) -> Setup {
    Setup { arena_bytes: Some(1 << 20), reserved_units, ..Setup::default() }
}

fn text(output: &Output) -> String {
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    format!("{}\n{out}{err}", output.status)
}
