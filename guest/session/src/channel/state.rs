//! What the program's threads share with the service thread.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use evenbeat_core::collective::{Breakage, MemberId, Position};
use evenbeat_core::device::{DeviceAddr, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::graph::NodeId;
use evenbeat_core::order::Order;
use evenbeat_core::program::{Notice, Point, Question, StreamId, TransferId};

use super::loaded::Loading;
use super::staging::StagingCache;
use super::transfer::{Role, Transfer};
use crate::error::Error;

/// A host function. If the session fails before its turn comes, it is given that failure.
pub(crate) type HostFunction = Box<dyn FnOnce(Result<(), Error>) + Send>;

#[derive(Default)]
pub(crate) struct State {
    /// The process's streams and events, and how far each has settled.
    pub(crate) order: Order,
    /// Only the service thread sets it, as it ends. So whoever sees it knows that no transfer will
    /// touch the program's memory again.
    pub(crate) failure: Option<Failure>,
    pub(crate) transfers: HashMap<TransferId, Transfer>,
    /// The uploads whose calls wait until all their bytes have been read.
    pub(crate) unread: Vec<TransferId>,
    /// The bytes that staged uploads hold now.
    pub(crate) staged: u64,
    pub(crate) staging_cache: StagingCache,
    /// The unfinished downloads into each pinned buffer that has any.
    pub(crate) downloads: HashMap<DeviceAddr, Downloads>,
    /// Host functions that have yet to return. One that has started is `None`.
    pub(crate) calls: HashMap<Point, Option<HostFunction>>,
    /// Holds that have yet to be released, each with whether its stream has reached it.
    pub(super) holds: HashMap<Point, bool>,
    /// Answers that their askers have yet to collect.
    pub(crate) answers: HashMap<Question, Notice>,
    /// Modules that have been sent and not yet loaded.
    pub(crate) loads: HashMap<Question, Loading>,
    /// The process's places in communicators.
    pub(crate) members: HashMap<MemberId, Membership>,
    last_number: u64,
}

/// One rank of a communicator.
pub(crate) struct Membership {
    pub(crate) gpu: GpuId,
    pub(crate) scratch: DeviceAddr,
    /// It is known once all the ranks have joined.
    pub(crate) position: Option<Position>,
    pub(crate) broken: Option<Breakage>,
    /// The end of its latest group.
    pub(crate) last: Option<Point>,
    /// The latest that was captured: the capture, and the node.
    pub(crate) captured: Option<(u64, NodeId)>,
}

impl Membership {
    pub(crate) fn new(gpu: GpuId, scratch: DeviceAddr) -> Self {
        Self { gpu, scratch, position: None, broken: None, last: None, captured: None }
    }

    pub(crate) fn hear(&mut self, news: Result<Position, Breakage>) {
        match news {
            Ok(position) => self.position = Some(position),
            Err(why) => self.broken = Some(why),
        }
    }
}

/// The unfinished downloads into one pinned buffer.
#[derive(Default)]
pub(crate) struct Downloads {
    pub(super) count: u64,
    /// The position of the last of them in each stream.
    pub(crate) ends: BTreeMap<StreamId, u64>,
}

impl State {
    /// A number for a new transfer or question.
    pub(crate) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// The transfer that has just been started under this lock.
    pub(crate) fn latest_transfer(&self) -> TransferId {
        TransferId(self.last_number)
    }

    /// Forgets a finished transfer, and undoes what was counted when it started.
    pub(crate) fn retire(&mut self, id: TransferId, transfer: Transfer) {
        self.unread.retain(|&it| it != id);
        let bytes = transfer.bytes();
        match transfer.role {
            Role::Staged(block) => {
                self.staged -= bytes;
                self.staging_cache.keep(block);
            }
            Role::Sink(Some(buffer)) => {
                if let Entry::Occupied(mut downloads) = self.downloads.entry(buffer) {
                    downloads.get_mut().count -= 1;
                    if downloads.get().count == 0 {
                        downloads.remove();
                    }
                }
            }
            _ => {}
        }
    }
}
