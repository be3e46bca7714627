//! Loads that wait for their time and for the GPU to empty, and the kernels of the modules that it
//! has.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use super::code::Code;
use super::drain::{Drain, Hold, Launches};
use super::error::TaskError;
use super::load_times::LoadTime;
use super::round::{Preload, Round};
use crate::codec::{Outbox, encode, encoded_len};
use crate::device::{Device, DeviceError, DeviceInfo, KernelInfo, Launch, ModuleId, ModuleInfo};
use crate::failure::{Failure, LoadError, LoadFault, Violation, ensure};
use crate::limits::{MODULES, TABLE_BYTES};
use crate::loading::{Preloaded, padded_len};
use crate::message::Report;
use crate::store::Place;

/// What a part of a description leaves of its record, for a report of progress.
const PROGRESS_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Modules {
    /// Those that a process has asked for, and that wait to be loaded.
    complete: VecDeque<(ModuleId, Place)>,
    pub(super) round: Round,
    kernels: BTreeMap<ModuleId, Vec<KernelInfo>>,
    /// The encoded description of each preloaded module, until the client asks for it. Encoding it
    /// then would delay a call on the driver, and so show that the module was used.
    descriptions: BTreeMap<ModuleId, Bytes>,
    /// What is left to send of those that it has asked for.
    asked: VecDeque<Bytes>,
    /// Those that the client has given up. They are unloaded with the next load, since the bus
    /// shows that anyway.
    retired: Vec<ModuleId>,
    /// The attempt to empty the GPU, while a load waits.
    drain: Option<Drain>,
    /// The schedule's command interval.
    tick: Duration,
    /// What may start now, if the bus is padded. Otherwise any load may, at its own size.
    pub(super) time: Option<LoadTime>,
}

impl Modules {
    pub(super) fn new(tick: Duration) -> Self {
        Self { tick, ..Self::default() }
    }

    pub(super) fn complete(&mut self, module: ModuleId, place: Place) -> Result<(), Failure> {
        self.check_room()?;
        self.complete.push_back((module, place));
        Ok(())
    }

    pub(super) fn preload(&mut self, preload: Preload) -> Result<(), Failure> {
        self.check_room()?;
        self.round.add(preload)
    }

    pub(super) fn retire(&mut self, module: ModuleId) -> Result<(), Failure> {
        ensure(self.kernels.remove(&module).is_some(), Violation::InvalidUnload)?;
        self.descriptions.remove(&module);
        self.retired.push(module);
        Ok(())
    }

    pub(super) fn describe(&mut self, module: ModuleId) -> Result<(), Failure> {
        self.asked.push_back(self.descriptions.remove(&module).ok_or(Violation::MissingCode)?);
        Ok(())
    }

    /// Puts the next part of a description in an empty outbox, so that no other report waits for
    /// more than one record.
    pub(super) fn send_description(&mut self, outbox: &mut Outbox, record_bytes: usize) {
        let Some(rest) = self.asked.front_mut().filter(|_| outbox.waiting() == 0) else { return };
        let part = rest.split_to(rest.len().min(record_bytes - PROGRESS_BYTES));
        let is_last = self.asked.pop_front_if(|rest| rest.is_empty()).is_some();
        outbox.push(&Report::Described(part, is_last));
    }

    pub(super) fn wants_load(&self) -> bool {
        let is_near = |time| self.round.is_near(time, self.drain.is_some());
        !self.complete.is_empty() || self.time.is_some_and(is_near)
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

    /// Loads what has been asked for, and begins a round, as far as it is their time. Call only once
    /// the program's queues have drained.
    pub(super) fn load(
        &mut self,
        code: &Code,
        device: &mut dyn Device,
        outbox: &mut Outbox,
    ) -> Result<(), TaskError> {
        while self.time.is_none_or(|time| time.is_moment)
            && let Some((module, place)) = self.complete.pop_front()
        {
            let outcome = self.load_one(module, place, self.time.is_some(), code, device)?;
            outbox.push(&Report::Loaded(outcome));
            self.drain = None;
        }
        self.time.into_iter().for_each(|time| self.round.begin_if_due(time));
        Ok(())
    }

    /// Makes the next load of the round that has begun. They are made one at a time, so that the
    /// worker's host can see a session end in the seconds that they take together.
    pub(super) fn continue_round(
        &mut self,
        code: &Code,
        device: &mut dyn Device,
        outbox: &mut Outbox,
    ) -> Result<(), TaskError> {
        // Their memory counts towards the room for the round.
        self.unload_retired(device)?;
        let Some(Preload { module, place, is_padded }) = self.round.next(device)? else {
            self.drain = None;
            self.round.finish(Preloaded::NoRoom, outbox);
            return Ok(());
        };
        let outcome = match self.load_one(module, place, is_padded, code, device)? {
            Ok(info) => {
                self.descriptions.insert(module, encode(&info).into());
                if info.has_state { Preloaded::Stateful } else { Preloaded::Stateless }
            }
            Err(LoadError::Driver(LoadFault::OutOfMemory, _)) => Preloaded::NoRoom,
            Err(_) => Preloaded::Refused,
        };
        self.round.note(outcome);
        Ok(())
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

    fn check_room(&self) -> Result<(), Failure> {
        let waiting = self.complete.len() + self.round.left();
        ensure(self.kernels.len() + waiting < MODULES as usize, Violation::TooManyModules)
    }

    /// The outer error ends the session or the worker, and the inner one only this load.
    fn load_one(
        &mut self,
        module: ModuleId,
        place: Place,
        is_padded: bool,
        code: &Code,
        device: &mut dyn Device,
    ) -> Result<Result<ModuleInfo, LoadError>, TaskError> {
        let mut image = code.read(place)?;
        if is_padded {
            // Every kind of image says where it ends, or is text that ends at a zero.
            image.resize(padded_len(image.len()), 0);
        }
        self.unload_retired(device)?;
        Ok(match device.load(module, &image) {
            Err(fault @ DeviceError::Fault(..)) => return Err(fault.into()),
            Err(refusal) => {
                let kind = match refusal {
                    DeviceError::NotLoaded(kind, _) => kind,
                    _ => LoadFault::InvalidImage,
                };
                Err(LoadError::Driver(kind, refusal.to_string().chars().take(4096).collect()))
            }
            // The margin is for the messages that wrap it.
            Ok(info) if encoded_len(&info) + 64 > TABLE_BYTES => {
                self.retired.push(module);
                Err(LoadError::TableTooLarge)
            }
            Ok(info) => {
                self.kernels.insert(module, info.kernels.clone());
                Ok(info)
            }
        })
    }

    fn unload_retired(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        for retired in self.retired.drain(..) {
            if let Err(fault @ DeviceError::Fault(..)) = device.unload(retired) {
                return Err(fault);
            }
        }
        Ok(())
    }

    /// Refuses all that wait.
    fn refuse(&mut self, outbox: &mut Outbox) {
        self.drain = None;
        self.round.finish(Preloaded::Refused, outbox);
        for _ in self.complete.drain(..) {
            outbox.push(&Report::Loaded(Err(LoadError::KernelRunning)));
        }
    }
}
