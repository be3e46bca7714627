//! What kills a context, and what the device does afterwards.

use std::time::{Duration, Instant};

use evenbeat_core::device::{Builtin, DeviceError, Direction, Dma, ModuleId, Region, Tag, TagAt};
use evenbeat_core::failure::FaultKind;

use crate::Probe;
use crate::cipher::Station;
use crate::probe::image;
use crate::rig::{PIPELINE, PROGRAM, Rig, SPARE_BUFFER, SPARE_FENCE};

pub fn a_bad_address_faults(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    rig.launch(PROGRAM, &probe.launch("probe_places", &[0, 0x1000_0000_0000, 0, 0]));
    expect_fault(rig, &probe, FaultKind::Address);
}

pub fn a_trap_faults(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    rig.launch(PROGRAM, &probe.launch("probe_trap", &[]));
    expect_fault(rig, &probe, FaultKind::Trap);
}

pub fn copy_in_traps_on_an_older_tag(rig: &mut Rig<'_>) {
    copy_in_finding(rig, Tag(6));
}

pub fn copy_in_traps_on_a_newer_tag(rig: &mut Rig<'_>) {
    copy_in_finding(rig, Tag(7 + (1 << 32)));
}

pub fn seal_traps_on_an_older_tag(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    let mut station = Station::new(rig, 64);
    station.tag.tag.0 += 1;
    rig.submit(PROGRAM, &station.seal(64, 64));
    expect_fault(rig, &probe, FaultKind::Trap);
}

pub fn closing_does_not_wait_for_an_endless_kernel(rig: &mut Rig<'_>) {
    let probe = rig.probe();
    let gate = rig.allocate(8);
    rig.launch(PROGRAM, &probe.launch("probe_wait", &[gate.0]));
    rig.device().signal(PROGRAM, SPARE_FENCE).unwrap();
    rig.run(PIPELINE, &Builtin::NoOp);
    assert_eq!(rig.device().reached(SPARE_FENCE), Ok(false));
    let start = Instant::now();
    rig.close();
    assert!(start.elapsed() < Duration::from_secs(60), "closing took {:?}", start.elapsed());
}

fn copy_in_finding(rig: &mut Rig<'_>, Tag(found): Tag) {
    let probe = rig.probe();
    let word = rig.allocate(8);
    let from = rig.allocate(8);
    let to = rig.allocate(8);
    rig.write(word, &found.to_le_bytes());
    let tag = TagAt { word, tag: Tag(7) };
    let to = Region::linear(to, 8);
    rig.submit(PROGRAM, &Builtin::CopyIn { tag, from, to, start: 0, len: 8 });
    expect_fault(rig, &probe, FaultKind::Trap);
}

/// Waits for the fault, and then tries every call.
fn expect_fault(rig: &mut Rig<'_>, probe: &Probe, kind: FaultKind) {
    let fault = rig.try_finish(PROGRAM).expect_err("the kernel should fault");
    assert!(matches!(&fault, DeviceError::Fault(found, _) if *found == kind), "{fault:?}");
    let device = rig.device();
    let addr = device.private_memory();
    let results = [
        device.load(ModuleId(1), image(device.info())).map(drop),
        device.launch(PROGRAM, &probe.launch("probe_count", &[])),
        device.builtin(PIPELINE, &Builtin::NoOp),
        device
            .dma(PIPELINE, Dma { direction: Direction::Down, buffer: SPARE_BUFFER, addr, len: 8 }),
        device.signal(PIPELINE, SPARE_FENCE),
        device.reached(SPARE_FENCE).map(drop),
        device.drain(),
    ];
    assert_eq!(results, [(); 7].map(|()| Err(fault.clone())));
}
