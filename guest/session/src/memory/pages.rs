//! Reserving addresses, and having pages of an arena moved behind them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::program::{GpuOp, Mapping, Notice, Op, Question, Request, StreamId};

use super::address_map::AddressMap;
use crate::access::Access;
use crate::channel::Channel;
use crate::coherence::CoherenceSet;
use crate::error::{Error, Unsupported, wrong_answer};
use crate::os::lock;

/// The most unmappings that are not waited for.
const MOST_RETURNING: usize = 1024;

/// Puts memory behind reserved addresses, on a GPU that has
/// [pages](evenbeat_core::device::DeviceInfo::page_bytes). A page stays for as long as any mapped range
/// touches it.
pub struct Pages {
    pub(crate) channel: Arc<Channel>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) coherence: Arc<CoherenceSet>,
    /// The unmappings whose pages may still be on their way back to the arena.
    pub(crate) returning: Mutex<VecDeque<Question>>,
}

impl Pages {
    /// Takes addresses that no other process has, and no memory.
    pub fn reserve(&self, len: u64, alignment: u64) -> Result<DeviceAddr, Error> {
        match self.channel.ask(|question| Request::ReserveAddresses(question, len, alignment))? {
            Notice::Allocated(_, addr) => addr.ok_or(Error::OutOfMemory),
            _ => Err(wrong_answer()),
        }
    }

    /// Gives those back, once nothing is mapped there.
    pub fn release(&self, addr: DeviceAddr) -> Result<(), Error> {
        self.channel.check().map(|()| self.channel.send(&Request::Free(addr)))
    }

    /// Keeps so many pages of a GPU for this process's next mappings, in place of any number before.
    pub fn set_aside(&self, gpu: GpuId, count: u64) -> Result<(), Error> {
        self.outcome(self.channel.begin_asking(|question| Request::SetAside(question, gpu, count))?)
    }

    /// Puts memory behind all of some ranges, or behind none. It waits once, for every page's move.
    pub fn map(&self, gpu: GpuId, ranges: &[Extent]) -> Result<(), Error> {
        let ask = |&range| self.channel.begin_asking(|question| Request::Map(question, gpu, range));
        let questions = ranges.iter().map(ask).collect::<Result<Vec<_>, _>>()?;
        let outcomes: Vec<_> = questions.into_iter().map(|it| self.outcome(it)).collect();
        let Some(error) = outcomes.iter().find_map(|it| it.clone().err()) else { return Ok(()) };
        for (&range, outcome) in ranges.iter().zip(outcomes) {
            if outcome != Err(Error::OutOfMemory) {
                self.unmap(gpu, range)?;
            }
        }
        Err(error)
    }

    /// Undoes the mapping of one range that no work uses, without waiting.
    pub fn unmap(&self, gpu: GpuId, range: Extent) -> Result<(), Error> {
        let question =
            self.channel.begin_asking(|question| Request::Unmap(question, gpu, range))?;
        let mut returning = lock(&self.returning);
        returning.push_back(question);
        let is_full = returning.len() > MOST_RETURNING;
        let oldest = returning.pop_front_if(|_| is_full);
        oldest.map_or(Ok(()), |question| self.channel.answer(question).map(drop))
    }

    /// Waits until the arenas have the pages of every unmapping again. Says whether there were any.
    pub fn await_returns(&self) -> Result<bool, Error> {
        self.channel.check_not_forked()?;
        let mut returning = lock(&self.returning);
        let were_any = !returning.is_empty();
        returning.drain(..).try_for_each(|question| self.channel.answer(question).map(drop))?;
        Ok(were_any)
    }

    /// Makes a mapped range part of a [`Buffer`](crate::Buffer), so that copies and fills can use it.
    pub fn show(&self, gpu: GpuId, range: Extent) -> Result<(), Error> {
        self.addresses.buffers().map(|mut buffers| buffers.join(gpu, range))
    }

    /// Undoes that.
    pub fn hide(&self, range: Extent) -> Result<(), Error> {
        self.addresses.buffers().map(|mut buffers| buffers.cut(range))
    }

    /// Holds copies and fills of a range to some access.
    pub fn set_access(&self, range: Extent, access: Access) -> Result<(), Error> {
        self.addresses.buffers().map(|mut buffers| buffers.access.set(range, access))
    }

    /// Has the process fail, before a wait returns, if work on a GPU changes a range of whole lines. That
    /// takes a little memory, whose address this gives. A blank range is overwritten.
    pub fn guard(
        &self,
        gpu: GpuId,
        range: Extent,
        access: Access,
        is_blank: bool,
    ) -> Result<DeviceAddr, Error> {
        self.coherence.of(gpu).guard(range, access, is_blank)
    }

    /// Undoes that. The ranges must stay mapped until the work so far is over.
    pub fn unguard(&self, gpu: GpuId, shadows: &[DeviceAddr]) -> Result<(), Error> {
        self.coherence.of(gpu).unguard(shadows)
    }

    /// Copies within a stream's GPU, whether or not the two ranges are shown, and waits.
    pub fn copy(&self, stream: StreamId, to: DeviceAddr, from: Extent) -> Result<(), Error> {
        let [to, from] = [to, from.addr].map(|addr| Region::linear(addr, from.len));
        let point = self.channel.admit(stream)?.append(Op::Gpu(GpuOp::Copy { from, to }));
        self.channel.settle(&[point])
    }

    fn outcome(&self, question: Question) -> Result<(), Error> {
        match self.channel.answer(question)? {
            Notice::Mapped(_, Mapping::Done) => Ok(()),
            Notice::Mapped(_, Mapping::NoRoom | Mapping::Taken) => Err(Error::OutOfMemory),
            Notice::Mapped(_, Mapping::Failed) => Err(Unsupported::ReservedAddressTaken.into()),
            _ => Err(wrong_answer()),
        }
    }
}
