//! What `DriverDevice` asks of a driver, and what it keeps from it. The conformance suite checks
//! the results, on each real back end.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::rc::Rc;

use evenbeat_backend_driver::{Dispatch, Driver, DriverDevice, Module, Units};
use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, DeviceError, DeviceInfo, Direction, Dma, Fence, HostBuffer,
    KernelInfo, ModuleInfo, Queue, Region, Setup,
};
use evenbeat_core::failure::FaultKind;
use evenbeat_kernels::Kernel;

type Outcome<T = ()> = Result<T, DeviceError>;

/// What the driver has been asked, and how it is to answer.
#[derive(Default)]
struct FakeState {
    launches: Vec<(Units, Kernel)>,
    copies: usize,
    error: Option<DeviceError>,
    program_never_ends: bool,
    events_are_pending: bool,
    released: bool,
}

struct FakeDriver(Rc<RefCell<FakeState>>);

// SAFETY: pinned memory is leaked, so it outlives the driver, and no copy touches it.
unsafe impl Driver for FakeDriver {
    type Stream = Units;
    type Event = ();
    type Function = Kernel;

    fn info(&mut self) -> Outcome<DeviceInfo> {
        Ok(DeviceInfo { compute_units: 20, ..DeviceInfo::default() })
    }
    fn reserve_units(&mut self, units: Option<u32>) -> Outcome<u32> {
        Ok(units.unwrap_or(4))
    }
    fn spare_units(&self) -> u32 {
        1
    }
    fn stream(&mut self, units: Units) -> Outcome<Units> {
        Ok(units)
    }
    fn event(&mut self, _: bool) -> Outcome {
        Ok(())
    }
    fn free_bytes(&mut self) -> Outcome<u64> {
        Ok(64 << 30)
    }
    fn allocate(&mut self, _: u64) -> Outcome<DeviceAddr> {
        Ok(DeviceAddr(4096))
    }
    fn allocate_arena(&mut self, place: DeviceAddr, _: u64) -> Outcome<DeviceAddr> {
        Ok(place)
    }
    fn pin(&mut self, bytes: usize) -> Outcome<NonNull<u8>> {
        Ok(NonNull::from(vec![0xff_u8; bytes].leak()).cast())
    }
    fn open_console(&mut self, _: Option<DeviceAddr>) -> Result<DeviceAddr, DeviceError> {
        unreachable!("no setup here has a console")
    }

    fn load_builtins(&mut self) -> Outcome<Module<Kernel>> {
        let functions: Vec<Kernel> = Kernel::ALL.into_iter().rev().collect();
        let named =
            |kernel: &Kernel| KernelInfo { name: kernel.name().into(), ..Default::default() };
        let kernels = functions.iter().map(named).collect();
        Ok(Module { info: ModuleInfo { kernels, ..Default::default() }, functions, handle: 0 })
    }
    fn load(&mut self, _: &[u8]) -> Outcome<Module<Kernel>> {
        self.load_builtins()
    }
    fn unload(&mut self, _: Module<Kernel>) -> Outcome {
        Ok(())
    }
    unsafe fn launch(&mut self, &units: &Units, &kernel: &Kernel, _: &Dispatch<'_>) -> Outcome {
        let mut state = self.0.borrow_mut();
        state.launches.push((units, kernel));
        state.error.take().map_or(Ok(()), Err)
    }
    unsafe fn copy(&mut self, _: &Units, _: Direction, _: NonNull<u8>, _: Region) -> Outcome {
        self.0.borrow_mut().copies += 1;
        Ok(())
    }
    fn record(&mut self, _: &Units, _: &()) -> Outcome {
        Ok(())
    }
    fn is_reached(&mut self, _: &()) -> Outcome<bool> {
        Ok(!self.0.borrow().events_are_pending)
    }
    fn wait(&mut self, _: &Units, _: &()) -> Outcome {
        Ok(())
    }
    fn elapsed_ms(&mut self, _: &(), _: &()) -> Outcome<f32> {
        Ok(0.0)
    }
    fn is_idle(&mut self, &units: &Units) -> Outcome<bool> {
        Ok(units == Units::Reserved || !self.0.borrow().program_never_ends)
    }
    fn synchronize(&mut self, _: &Units) -> Outcome {
        Ok(())
    }
}

impl Drop for FakeDriver {
    fn drop(&mut self) {
        self.0.borrow_mut().released = true;
    }
}

fn open() -> (DriverDevice<FakeDriver>, Rc<RefCell<FakeState>>) {
    let state = Rc::<RefCell<FakeState>>::default();
    let setup = Setup { host_buffers: vec![10], fences: 1, ..Setup::default() };
    (DriverDevice::open(FakeDriver(state.clone()), &setup).unwrap(), state)
}

#[test]
fn opening_takes_nearly_all_memory_and_runs_every_kernel() {
    let (mut device, state) = open();
    let info = device.info();
    assert_eq!((info.arena.len, info.compute_units, info.reserved_units), (62 << 30, 15, 4));
    assert_eq!(device.host_buffer(HostBuffer(0)), [0; 10]);
    for kernel in Kernel::ALL {
        for units in [Units::Reserved, Units::Rest] {
            assert!(state.borrow().launches.contains(&(units, kernel)), "{units:?} {kernel:?}");
        }
    }
}

#[test]
fn a_setup_that_does_not_fit_is_refused() {
    let too_much = Setup { arena_bytes: Some((64 << 30) + 1), ..Setup::default() };
    let too_many = Setup { reserved_units: Some(20), ..Setup::default() };
    for (setup, words) in [(too_much, "does not fit"), (too_many, "cannot reserve 20")] {
        let state = Rc::<RefCell<FakeState>>::default();
        let error = DriverDevice::open(FakeDriver(state.clone()), &setup).err().unwrap();
        assert!(error.to_string().contains(words), "{error}");
        assert!(state.borrow().released);
    }
}

#[test]
fn a_dma_past_its_buffer_never_reaches_the_driver() {
    let (mut device, state) = open();
    state.take();
    let dma = |len| {
        Dma::new(
            Direction::Down,
            HostBuffer(0),
            evenbeat_core::device::GpuId(0).arena_room().addr,
            len,
        )
    };
    assert_eq!(device.dma(Queue::Pipeline(0), dma(10)), Ok(()));
    assert!(matches!(device.dma(Queue::Pipeline(0), dma(11)), Err(DeviceError::Refused(_))));
    assert_eq!(state.borrow().copies, 1);
}

const BUFFER: HostBuffer = HostBuffer(0);
fn download() -> Dma {
    Dma::new(Direction::Down, BUFFER, DeviceAddr(4096), 10)
}

#[test]
fn a_host_buffer_is_out_of_reach_until_its_dma_is_known_to_be_over() {
    let (mut device, state) = open();
    let is_in_reach = |device: &mut DriverDevice<FakeDriver>| {
        let borrowed = catch_unwind(AssertUnwindSafe(|| _ = device.host_buffer(BUFFER)));
        let lent = catch_unwind(AssertUnwindSafe(|| device.lend(BUFFER)));
        assert_eq!(borrowed.is_ok(), lent.is_ok());
        lent.map(|lent| device.take_back(lent)).is_ok()
    };
    let queue = Queue::Pipeline(0);
    device.signal(queue, Fence(0)).unwrap();
    device.dma(queue, download()).unwrap();
    assert!(device.reached(Fence(0)).unwrap() && !is_in_reach(&mut device), "an earlier fence");
    device.signal(Queue::Pipeline(1), Fence(0)).unwrap();
    assert!(device.reached(Fence(0)).unwrap() && !is_in_reach(&mut device), "another queue");
    device.signal(queue, Fence(0)).unwrap();
    state.borrow_mut().events_are_pending = true;
    assert!(!device.reached(Fence(0)).unwrap() && !is_in_reach(&mut device), "a pending fence");
    state.borrow_mut().events_are_pending = false;
    assert!(device.reached(Fence(0)).unwrap() && is_in_reach(&mut device));
    device.dma(queue, download()).unwrap();
    device.drain().unwrap();
    assert!(is_in_reach(&mut device));
}

#[test]
fn a_lent_buffer_takes_no_dma_and_keeps_its_driver_alive() {
    let (mut device, state) = open();
    let mut lent = device.lend(BUFFER);
    lent.bytes().fill(7);
    assert!(matches!(device.dma(Queue::Pipeline(0), download()), Err(DeviceError::Refused(_))));
    assert_eq!(device.take_back(lent), BUFFER);
    assert_eq!(device.host_buffer(BUFFER), [7; 10]);
    let _lent = device.lend(BUFFER);
    drop(device);
    assert!(!state.borrow().released);

    let (mut device, state) = open();
    drop(device.lend(BUFFER));
    drop(device);
    assert!(state.borrow().released);
}

#[test]
#[should_panic = "another device's"]
fn a_device_takes_back_only_its_own_buffers() {
    open().0.take_back(open().0.lend(BUFFER));
}

#[test]
fn a_fault_lasts_and_a_refusal_does_not() {
    let (mut device, state) = open();
    let fault = DeviceError::Fault(FaultKind::Trap, "trap".into());
    for (error, later) in
        [(DeviceError::Refused("no".into()), Ok(true)), (fault.clone(), Err(fault))]
    {
        state.borrow_mut().error = Some(error.clone());
        assert_eq!(device.builtin(Queue::Pipeline(0), &Builtin::NoOp), Err(error));
        assert_eq!(device.reached(Fence(0)), later);
    }
    drop(device);
    assert!(state.borrow().released);
}

#[test]
fn closing_clears_both_memories_and_releases_only_a_gpu_that_has_stopped() {
    for (program_never_ends, units) in [(false, Units::Rest), (true, Units::Reserved)] {
        let (device, state) = open();
        state.replace(FakeState { program_never_ends, ..FakeState::default() });
        drop(device);
        assert_eq!(state.borrow().launches, [(units, Kernel::Fill); 2]);
        assert_eq!(state.borrow().released, !program_never_ends);
    }
}
