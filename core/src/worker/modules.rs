//! Code objects as they arrive, and the kernels of those that have been loaded.

use std::collections::VecDeque;

use crate::codec::{Outbox, encoded_len};
use crate::device::{Device, DeviceError, DeviceInfo, KernelInfo, Launch, ModuleId};
use crate::failure::{Failure, ensure};
use crate::limits::{MESSAGE_BYTES, MODULE_BYTES, MODULES};
use crate::message::Report;

#[derive(Default)]
pub(super) struct Modules {
    partial: Vec<u8>,
    complete: VecDeque<Vec<u8>>,
    /// The bytes in both.
    held_bytes: usize,
    /// The kernels of each module, by its number. One that failed to load has none.
    kernels: Vec<Vec<KernelInfo>>,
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

    pub(super) fn complete(&mut self) -> Result<(), Failure> {
        ensure(self.kernels.len() + self.complete.len() < MODULES as usize, "too many modules")?;
        self.complete.push_back(std::mem::take(&mut self.partial));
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
        while let Some(image) = self.complete.pop_front() {
            self.held_bytes -= image.len();
            let outcome = match device.load(ModuleId(self.kernels.len() as u32), &image) {
                Err(fault @ DeviceError::Fault(..)) => return Err(fault),
                Err(refusal) => Err(refusal.to_string().chars().take(4096).collect()),
                // The margin is for the messages that wrap it.
                Ok(info) if encoded_len(&info) + 64 > MESSAGE_BYTES => {
                    Err(format!("its table of kernels is larger than {} MiB", MESSAGE_BYTES >> 20))
                }
                Ok(info) => Ok(info),
            };
            self.kernels
                .push(outcome.as_ref().map(|info| info.kernels.clone()).unwrap_or_default());
            outbox.push(&Report::Loaded(outcome));
        }
        Ok(())
    }

    pub(super) fn check(&self, launch: &Launch, gpu: &DeviceInfo) -> Result<(), Failure> {
        let kernel = self
            .kernels
            .get(launch.module.0 as usize)
            .and_then(|kernels| kernels.get(launch.kernel as usize));
        ensure(
            kernel.is_some_and(|kernel| launch.check(gpu, kernel).is_ok()),
            "a launch that cannot run",
        )
    }
}
