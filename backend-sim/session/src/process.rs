//! A program's process, which answers its client at once.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes};
use evenbeat_core::client::{Client, ProcessId, RunId};
use evenbeat_core::console::Message;
use evenbeat_core::device::{DeviceAddr, ModuleId, ModuleInfo};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::Order;
use evenbeat_core::program::*;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

pub const PROBE: &[u8] =
    include_bytes!("../../../backend-common/conformance/code/probe.gfx90a.hsaco");

#[derive(Default)]
pub struct Process {
    pub id: Option<ProcessId>,
    pub order: Order,
    pub failure: Option<Failure>,
    pub stored: BTreeMap<TransferId, Vec<u8>>,
    pub stamps: BTreeMap<Point, u64>,
    /// Host functions that have been called, and the streams whose functions do not return yet.
    pub called: Vec<Point>,
    pub slow_calls: BTreeSet<StreamId>,
    /// What its kernels have printed.
    pub printed: Vec<Message>,
    /// It reads no notices, as if stopped.
    pub stopped: bool,
    /// The latest answer to a question.
    pub answer: Option<Notice>,
    /// The notices that it has read.
    pub(crate) heard: u64,
    pub(crate) sources: BTreeMap<TransferId, Bytes>,
    /// On each GPU.
    pub probes: Vec<(ModuleId, ModuleInfo)>,
    /// The transfers that it has numbered.
    pub(crate) numbers: u64,
}

impl Process {
    pub fn attach(client: &mut Client) -> Self {
        Self::attach_to(client, RunId::FIRST)
    }

    pub fn attach_to(client: &mut Client, run: RunId) -> Self {
        let mut process = Self { id: client.attach_to(run), ..Self::default() };
        process.serve(client);
        process
    }

    pub fn serve(&mut self, client: &mut Client) {
        let Some(id) = self.id.filter(|_| !self.stopped) else { return };
        while let Some(notice) = client.notice(id) {
            self.heard += 1;
            match notice {
                Notice::Attached(_, session) => self.order = Order::new(session.gpus.len()),
                Notice::Settled(point) => {
                    self.order.settle(point, &mut |request| client.request(id, request))
                }
                Notice::Fetch(gpu, transfer, len) => {
                    client.request(
                        id,
                        Request::Piece(
                            gpu,
                            self.sources
                                .get_mut(&transfer)
                                .unwrap()
                                .copy_to_bytes(len as usize)
                                .into(),
                        ),
                    );
                }
                Notice::Store(transfer, bytes) => {
                    self.stored.entry(transfer).or_default().extend(&*bytes)
                }
                // A time that comes after its point has settled is too late for the program.
                Notice::Stamped(point, _) if self.order.is_settled(point) => {}
                Notice::Stamped(point, time) => _ = self.stamps.insert(point, time),
                Notice::Call(point) => {
                    assert!(self.order.is_settled(Point { count: point.count - 1, ..point }));
                    self.called.push(point);
                    if !self.slow_calls.contains(&point.stream) {
                        client.request(id, Request::Returned(point.stream));
                    }
                }
                Notice::Printed(messages) => self.printed.extend(messages),
                Notice::Failed(failure) => self.failure = Some(failure),
                answer => self.answer = Some(answer),
            }
        }
    }
}

pub const NOWHERE: DeviceAddr = DeviceAddr(0x10);

pub fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}
