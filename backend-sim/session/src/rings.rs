//! A worker's rings as queues in memory, and its copy threads.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::{Connection, Flow, PerConnection, SessionParams};
use evenbeat_core::record::HEAD_BYTES;
use evenbeat_core::worker::{CopyJob, Rings, has_copy_thread, ring_records};

use crate::cpu::Cpu;

type Ring = VecDeque<Vec<u8>>;

pub struct SimRings {
    pub to_worker: PerConnection<Ring>,
    pub from_worker: PerConnection<Ring>,
    pub copy_threads: Vec<SimCopyThread>,
    /// The flows down.
    flows: PerConnection<Flow>,
    cpu: Rc<Cpu>,
}

/// Does its jobs one at a time, each in [`Costs::copy_thread`](crate::cpu::Costs::copy_thread).
pub struct SimCopyThread {
    pub flow: Flow,
    /// It finishes no job in this time.
    pub stall: Range<Duration>,
    /// The records that it has copied.
    pub copies: u64,
    jobs: VecDeque<CopyJob>,
    /// When it began the oldest job, if it has.
    began: Option<Duration>,
    finished: VecDeque<CopyJob>,
}

impl SimRings {
    pub(crate) fn new(params: &SessionParams, cpu: Rc<Cpu>) -> Self {
        let connections = || params.ring_connections();
        let rings = || connections().map(|it| (it, Ring::new())).collect();
        let ways = |it| [Direction::Up, Direction::Down].map(|way| params.flow(it, way));
        let threaded = connections().flat_map(ways).filter(|flow| has_copy_thread(params, flow));
        Self {
            to_worker: rings(),
            from_worker: rings(),
            copy_threads: threaded.map(SimCopyThread::new).collect(),
            flows: connections().map(|it| (it, params.flow(it, Direction::Down))).collect(),
            cpu,
        }
    }

    /// Lets the copy threads do all that they can by this time.
    pub(crate) fn run_copy_threads(&mut self, now: Duration) {
        for thread in &mut self.copy_threads {
            let ring = match thread.flow.direction {
                Direction::Up => &mut self.to_worker[thread.flow.connection],
                Direction::Down => &mut self.from_worker[thread.flow.connection],
            };
            thread.run(now, self.cpu.costs.get().copy_thread, ring);
        }
    }

    fn copy_thread(&mut self, flow: &Flow) -> &mut SimCopyThread {
        let is_its =
            |other: Flow| other.connection == flow.connection && other.direction == flow.direction;
        let thread = self.copy_threads.iter_mut().find(|thread| is_its(thread.flow));
        thread.expect("the flow has no copy thread")
    }

    fn charge_for_copy(&self, len: usize) {
        self.cpu.spend(|costs| costs.handover + costs.copy_kib * (len / 1024) as u32);
    }
}

impl Rings for SimRings {
    fn read(&mut self, connection: Connection, offset: usize, into: &mut [u8]) -> Option<usize> {
        let bytes = self.to_worker[connection].front()?.get(offset..).unwrap_or_default();
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        let capacity = self.flows[connection].capacity as u32;
        match connection {
            _ if offset < HEAD_BYTES => {}
            Connection::Commands => self.cpu.spend(|costs| costs.plan * len as u32 / capacity),
            _ => self.charge_for_copy(len),
        }
        Some(len)
    }

    fn pop(&mut self, connection: Connection) {
        self.to_worker[connection].pop_front();
    }

    fn backlog(&mut self, connection: Connection) -> usize {
        self.from_worker[connection].len()
    }

    fn push(&mut self, connection: Connection, head: &[u8], body: &[u8]) -> bool {
        let flow = &self.flows[connection];
        let ring = &mut self.from_worker[connection];
        if ring.len() >= ring_records(flow) {
            return false;
        }
        ring.push_back(record(flow, head, body));
        match connection {
            Connection::Commands => self.cpu.spend(|costs| costs.report),
            Connection::Data(_) | Connection::PeerData(_) => self.charge_for_copy(body.len()),
            Connection::PeerProgress(_) => {}
        }
        true
    }

    fn start_copy(&mut self, flow: &Flow, job: CopyJob) {
        self.copy_thread(flow).jobs.push_back(job);
        self.run_copy_threads(self.cpu.now());
        if flow.direction == Direction::Down {
            self.cpu.spend(|costs| costs.handover);
        }
    }

    fn finished_copy(&mut self, flow: &Flow) -> Option<CopyJob> {
        self.run_copy_threads(self.cpu.now());
        self.copy_thread(flow).finished.pop_front()
    }
}

impl SimCopyThread {
    fn new(flow: Flow) -> Self {
        Self {
            flow,
            stall: Range::default(),
            copies: 0,
            jobs: VecDeque::new(),
            began: None,
            finished: VecDeque::new(),
        }
    }

    /// The jobs that it has been given and has not finished.
    pub fn jobs(&self) -> usize {
        self.jobs.len()
    }

    fn run(&mut self, now: Duration, cost: Duration, ring: &mut Ring) {
        let mut free = now;
        while let Some(job) = self.jobs.front_mut() {
            let can_begin = match self.flow.direction {
                Direction::Up => !ring.is_empty(),
                Direction::Down => ring.len() < ring_records(&self.flow),
            };
            if !can_begin {
                return;
            }
            free = *self.began.get_or_insert(free) + cost;
            if self.stall.contains(&free) {
                free = self.stall.end;
            }
            if now < free {
                return;
            }
            match self.flow.direction {
                Direction::Up => {
                    let record = ring.pop_front().expect("a record is waiting");
                    job.head.copy_from_slice(&record[..HEAD_BYTES]);
                    let body = &record[HEAD_BYTES..];
                    job.body.bytes()[..body.len()].copy_from_slice(body);
                }
                Direction::Down => ring.push_back(record(&self.flow, &job.head, job.body.bytes())),
            }
            self.finished.extend(self.jobs.pop_front());
            self.began = None;
            self.copies += 1;
        }
    }
}

/// What is not written is not zeros, so that padding which is sent as it was found would show.
fn record(flow: &Flow, head: &[u8], body: &[u8]) -> Vec<u8> {
    let mut record = [head, body].concat();
    record.resize(flow.record_bytes(), 0x5a);
    record
}
