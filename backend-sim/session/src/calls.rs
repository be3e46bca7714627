//! The calls that a test makes as the program.

use bytes::Bytes;
use evenbeat_core::device::{GpuId, Launch, ModuleId, ModuleInfo, Region};
use evenbeat_core::failure::LoadError;
use evenbeat_core::limits::PIECE_BYTES;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::*;

use crate::process::{PROBE, Process, noise};
use crate::sim::SimSession;

impl SimSession {
    pub fn request(&mut self, request: Request) {
        self.client.request(self.process.id.unwrap(), request);
    }

    pub fn stream(&mut self) -> StreamId {
        self.stream_on(GpuId(0))
    }

    pub fn stream_on(&mut self, gpu: GpuId) -> StreamId {
        self.process.order.create_stream(gpu, StreamKind::NonBlocking).unwrap()
    }

    pub fn enqueue(&mut self, stream: StreamId, op: Op) -> Point {
        let id = self.process.id.unwrap();
        self.process.order.append(stream, op, &mut |request| self.client.request(id, request))
    }

    pub fn allocate(&mut self, len: u64) -> Region {
        self.allocate_on(GpuId(0), len)
    }

    pub fn allocate_on(&mut self, gpu: GpuId, len: u64) -> Region {
        match self.ask(Request::Allocate(Question(0), gpu, len)) {
            Notice::Allocated(_, addr) => Region::linear(addr.unwrap(), len),
            other => panic!("{other:?}"),
        }
    }

    pub fn load(&mut self, image: &'static [u8]) -> Result<(ModuleId, ModuleInfo), LoadError> {
        self.load_on(GpuId(0), image)
    }

    fn load_on(
        &mut self,
        gpu: GpuId,
        image: &'static [u8],
    ) -> Result<(ModuleId, ModuleInfo), LoadError> {
        image
            .chunks(PIECE_BYTES)
            .for_each(|part| self.request(Request::Code(gpu, Bytes::from_static(part))));
        match self.ask(Request::Load(Question(0), gpu)) {
            Notice::Loaded(_, outcome) => outcome,
            other => panic!("{other:?}"),
        }
    }

    pub fn load_probe(&mut self) {
        self.process.probes =
            GpuId::all(self.nodes.len()).map(|gpu| self.load_on(gpu, PROBE).unwrap()).collect();
    }

    /// Launches one block of a kernel of the conformance suite.
    pub fn launch(&mut self, stream: StreamId, name: &str, threads: u32, values: &[u64]) -> Point {
        self.enqueue(stream, Op::Gpu(self.kernel(stream.gpu(), name, threads, values)))
    }

    /// The work of such a launch.
    pub fn kernel(&self, gpu: GpuId, name: &str, threads: u32, values: &[u64]) -> GpuOp {
        let (module, info) = &self.process.probes[gpu.index()];
        let (info, kernel) =
            info.kernels.iter().zip(0..).find(|(info, _)| info.name == name).unwrap();
        let words: Vec<_> = values.iter().map(|value| value.to_le_bytes()).collect();
        let args = info
            .pack(words.iter().zip(&info.params).map(|(word, param)| &word[..param.size as usize]));
        GpuOp::Launch(Launch::plain(*module, kernel, [1; 3], [threads, 1, 1], args.unwrap().into()))
    }

    /// Keeps a stream busy until the word at the returned address is not zero.
    pub fn block(&mut self, stream: StreamId) -> Region {
        let gate = self.allocate_on(stream.gpu(), 8);
        self.launch(stream, "probe_wait", 1, &[gate.addr.0]);
        gate
    }

    pub fn upload(&mut self, stream: StreamId, to: Region, bytes: &[u8]) -> Point {
        let transfer = self.transfer();
        self.process.sources.insert(transfer, Bytes::copy_from_slice(bytes));
        self.enqueue(stream, Op::Upload { transfer, to, after_downloads: false })
    }

    pub fn download(&mut self, stream: StreamId, from: Region) -> (TransferId, Point) {
        let transfer = self.transfer();
        (transfer, self.enqueue(stream, Op::Download { transfer, from }))
    }

    /// Copies from one GPU to another, with a stream on each. Gives the end of the second.
    pub fn copy_to_peer(
        &mut self,
        (sender, from): (StreamId, Region),
        (receiver, to): (StreamId, Region),
    ) -> Point {
        let id = self.process.id.unwrap();
        let most = self.params.schedule.peers.record.into();
        for (from, to) in from.pieces(most).zip(to.pieces(most)) {
            let emit = &mut |request| self.client.request(id, request);
            self.process.order.copy_to_peer((sender, from), (receiver, to), emit).unwrap();
        }
        self.process.order.end(receiver)
    }

    pub fn read(&mut self, stream: StreamId, from: Region) -> Vec<u8> {
        let (transfer, point) = self.download(stream, from);
        self.settle(point);
        self.process.stored.remove(&transfer).unwrap()
    }

    pub fn settle(&mut self, point: Point) {
        self.run_until(|sim| sim.process.order.is_settled(point) || sim.process.failure.is_some());
        assert!(self.process.order.is_settled(point), "{:?}", self.process.failure);
    }

    pub fn settle_all(&mut self) {
        self.process.order.whole_frontier().into_iter().for_each(|point| self.settle(point));
    }

    /// Attaches another process, which the calls here are then made in. Returns the one before, which
    /// reads no notices until it is put back.
    pub fn next_process(&mut self) -> Process {
        std::mem::replace(&mut self.process, Process::attach(&mut self.client))
    }

    pub fn kill_process(&mut self) {
        self.client.detach(self.process.id.take().unwrap());
    }

    /// Keeps every lane full: several streams upload, compute and download without a pause.
    /// Returns each download with the bytes that it should get.
    pub fn flood(&mut self, rounds: u64) -> Vec<(TransferId, Vec<u8>)> {
        let mut expected = Vec::new();
        for lane in 0..3 {
            let stream = self.stream();
            let region = self.allocate(5000 + lane);
            for round in 0..rounds {
                let bytes = noise(round * 3 + lane, region.width);
                self.upload(stream, region, &bytes);
                self.launch(stream, "probe_count", 64, &[]);
                self.enqueue(stream, Op::Stamp);
                expected.push((self.download(stream, region).0, bytes));
            }
        }
        expected
    }

    /// Checks that all that was downloaded is right, and returns how many bytes that is.
    pub fn check(&self, expected: &[(TransferId, Vec<u8>)]) -> usize {
        let stored = expected
            .iter()
            .filter_map(|(transfer, bytes)| Some((self.process.stored.get(transfer)?, bytes)));
        stored
            .inspect(|(got, bytes)| assert!(bytes.starts_with(got), "wrong data"))
            .map(|(got, _)| got.len())
            .sum()
    }

    pub fn ask(&mut self, request: Request) -> Notice {
        self.request(request);
        assert!(self.run_until(|sim| sim.process.answer.is_some()), "{:?}", self.process.failure);
        self.process.answer.take().unwrap()
    }

    fn transfer(&mut self) -> TransferId {
        self.process.numbers += 1;
        TransferId(self.process.numbers)
    }
}
