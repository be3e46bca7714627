//! Loads that wait for the GPU to empty, and the kernels of the modules that it has.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::code::Code;
use super::drain::{Drain, Hold, Launches};
use super::error::TaskError;
use crate::codec::{Outbox, encoded_len};
use crate::device::{Device, DeviceError, DeviceInfo, KernelInfo, Launch, ModuleId};
use crate::failure::{Failure, LoadError, LoadFault, Violation, ensure};
use crate::limits::{MESSAGE_BYTES, MODULES};
use crate::message::Report;
use crate::store::Place;

#[derive(Default)]
pub(super) struct Modules {
    /// Those whose code has arrived, and that wait to be loaded.
    complete: VecDeque<(ModuleId, Place)>,
    kernels: BTreeMap<ModuleId, Vec<KernelInfo>>,
    /// Those that the client has given up. They are unloaded with the next load, since the bus
    /// shows that anyway.
    retired: Vec<ModuleId>,
    /// The attempt to empty the GPU, while a load waits.
    drain: Option<Drain>,
    /// The schedule's command interval.
    tick: Duration,
}

impl Modules {
    pub(super) fn new(tick: Duration) -> Self {
        Self { tick, ..Self::default() }
    }

    pub(super) fn complete(&mut self, module: ModuleId, place: Place) -> Result<(), Failure> {
        ensure(
            self.kernels.len() + self.complete.len() < MODULES as usize,
            Violation::TooManyModules,
        )?;
        self.complete.push_back((module, place));
        Ok(())
    }

    pub(super) fn retire(&mut self, module: ModuleId) -> Result<(), Failure> {
        ensure(self.kernels.remove(&module).is_some(), Violation::InvalidUnload)?;
        self.retired.push(module);
        Ok(())
    }

    pub(super) fn wants_load(&self) -> bool {
        !self.complete.is_empty()
    }

    /// What the next batch must leave out, so that the GPU empties for a load. Loading beside
    /// running kernels would stall the pipeline until they had ended. A load that waits too long is
    /// refused.
    pub(super) fn hold(
        &mut self,
        now: Duration,
        kernels: Launches,
        finished: Launches,
        outbox: &mut Outbox,
    ) -> Hold {
        if !self.wants_load() {
            return Hold::Nothing;
        }
        let drain = self.drain.get_or_insert_with(|| Drain::new(now, self.tick, kernels));
        drain.poll(now, kernels, finished).unwrap_or_else(|| {
            self.refuse(outbox);
            Hold::Nothing
        })
    }

    /// Loads all that are complete. Call only once the program's queues have drained.
    pub(super) fn load(
        &mut self,
        code: &Code,
        device: &mut dyn Device,
        outbox: &mut Outbox,
    ) -> Result<(), TaskError> {
        while let Some((module, place)) = self.complete.pop_front() {
            let image = code.read(place)?;
            for retired in self.retired.drain(..) {
                if let Err(fault @ DeviceError::Fault(..)) = device.unload(retired) {
                    return Err(fault.into());
                }
            }
            let outcome = match device.load(module, &image) {
                Err(fault @ DeviceError::Fault(..)) => return Err(fault.into()),
                Err(refusal) => {
                    let kind = match refusal {
                        DeviceError::NotLoaded(kind, _) => kind,
                        _ => LoadFault::InvalidImage,
                    };
                    Err(LoadError::Driver(kind, refusal.to_string().chars().take(4096).collect()))
                }
                // The margin is for the messages that wrap it.
                Ok(info) if encoded_len(&info) + 64 > MESSAGE_BYTES => {
                    self.retired.push(module);
                    Err(LoadError::TableTooLarge)
                }
                Ok(info) => Ok(info),
            };
            if let Ok(info) = &outcome {
                self.kernels.insert(module, info.kernels.clone());
            }
            outbox.push(&Report::Loaded(outcome));
        }
        self.drain = None;
        Ok(())
    }

    /// Refuses all that are complete.
    fn refuse(&mut self, outbox: &mut Outbox) {
        self.drain = None;
        for _ in self.complete.drain(..) {
            outbox.push(&Report::Loaded(Err(LoadError::KernelRunning)));
        }
    }

    pub(super) fn check(&self, launch: &Launch, gpu: &DeviceInfo) -> Result<(), Failure> {
        let kernel = self
            .kernels
            .get(&launch.module)
            .and_then(|kernels| kernels.get(launch.kernel as usize));
        ensure(
            kernel.is_some_and(|kernel| launch.check(gpu, kernel).is_ok()),
            Violation::InvalidLaunch,
        )
    }
}
