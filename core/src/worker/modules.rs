//! Code objects as they arrive, and the kernels of those that have been loaded.

use std::collections::{BTreeMap, VecDeque};

use crate::codec::{Outbox, encoded_len};
use crate::device::{Device, DeviceError, DeviceInfo, KernelInfo, Launch, ModuleId};
use crate::failure::{Failure, ensure};
use crate::limits::{MESSAGE_BYTES, MODULE_BYTES, MODULES};
use crate::message::Report;

#[derive(Default)]
pub(super) struct Modules {
    partial: Vec<u8>,
    complete: VecDeque<(ModuleId, Vec<u8>)>,
    /// The bytes in both.
    held_bytes: usize,
    kernels: BTreeMap<ModuleId, Vec<KernelInfo>>,
    /// Those that the client has given up. They go at the next load, which the bus shows anyway.
    retired: Vec<ModuleId>,
}

impl Modules {
    pub(super) fn append(&mut self, part: &[u8]) -> Result<(), Failure> {
        ensure(
            self.held_bytes + part.len() <= MODULE_BYTES,
            "more code than the server holds at once",
        )?;
        self.held_bytes += part.len();
        self.partial.extend_from_slice(part);
        Ok(())
    }

    pub(super) fn complete(&mut self, module: ModuleId) -> Result<(), Failure> {
        ensure(self.kernels.len() + self.complete.len() < MODULES as usize, "too many modules")?;
        self.complete.push_back((module, std::mem::take(&mut self.partial)));
        Ok(())
    }

    pub(super) fn retire(&mut self, module: ModuleId) -> Result<(), Failure> {
        ensure(self.kernels.remove(&module).is_some(), "an unload of no module")?;
        self.retired.push(module);
        Ok(())
    }

    pub(super) fn wants_load(&self) -> bool {
        !self.complete.is_empty()
    }

    /// Loads all that are complete. The program's queues have drained.
    pub(super) fn load(
        &mut self,
        device: &mut dyn Device,
        outbox: &mut Outbox,
    ) -> Result<(), DeviceError> {
        while let Some((module, image)) = self.complete.pop_front() {
            self.held_bytes -= image.len();
            for retired in self.retired.drain(..) {
                if let Err(fault @ DeviceError::Fault(..)) = device.unload(retired) {
                    return Err(fault);
                }
            }
            let outcome = match device.load(module, &image) {
                Err(fault @ DeviceError::Fault(..)) => return Err(fault),
                Err(refusal) => Err(refusal.to_string().chars().take(4096).collect()),
                // The margin is for the messages that wrap it.
                Ok(info) if encoded_len(&info) + 64 > MESSAGE_BYTES => {
                    self.retired.push(module);
                    Err(format!("its table of kernels is larger than {} MiB", MESSAGE_BYTES >> 20))
                }
                Ok(info) => Ok(info),
            };
            if let Ok(info) = &outcome {
                self.kernels.insert(module, info.kernels.clone());
            }
            outbox.push(&Report::Loaded(outcome));
        }
        Ok(())
    }

    /// Refuses all that are complete.
    pub(super) fn refuse(&mut self, why: &str, outbox: &mut Outbox) {
        for (_, image) in self.complete.drain(..) {
            self.held_bytes -= image.len();
            outbox.push(&Report::Loaded(Err(why.into())));
        }
    }

    pub(super) fn check(&self, launch: &Launch, gpu: &DeviceInfo) -> Result<(), Failure> {
        let kernel = self
            .kernels
            .get(&launch.module)
            .and_then(|kernels| kernels.get(launch.kernel as usize));
        ensure(
            kernel.is_some_and(|kernel| launch.check(gpu, kernel).is_ok()),
            "a launch that cannot run",
        )
    }
}
