//! The CPU's work for each launch and each packet: packing, sealing, and the rings.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use evenbeat_core::codec::{Inbox, Outbox};
use evenbeat_core::device::{Direction, Key, Launch, ModuleId};
use evenbeat_core::link::LinkState;
use evenbeat_core::params::SessionParams;
use evenbeat_core::program::GpuOp;
use evenbeat_core::rate::Governor;
use evenbeat_core::record::Header;
use evenbeat_core::wire::{
    DATAGRAM_BYTES, Feedback, Path, PathSecret, Receiver, Route, Sender, Sink, Source, Transport,
};
use evenbeat_ipc::{Consumer, Producer, ring};
use evenbeat_runtime::HostCipher;

const LAUNCHES: u64 = 100;
const RECORDS: [u32; 2] = [16 << 10, 1 << 20];

/// Launches into a record's body, and out again.
fn pack(criterion: &mut Criterion) {
    let launch = Launch::plain(ModuleId(0), 0, [64, 1, 1], [256, 1, 1], vec![0; 64].into());
    let launch = GpuOp::Launch(launch);
    let mut outbox = Outbox::default();
    let mut inbox = <Inbox>::default();
    let mut group = criterion.benchmark_group("pack");
    group.throughput(Throughput::Elements(LAUNCHES)).bench_function("launches", |bencher| {
        bencher.iter(|| {
            (0..LAUNCHES).for_each(|_| outbox.push(&launch));
            outbox.take(usize::MAX, |bytes| inbox.extend(bytes));
            std::iter::from_fn(|| inbox.pop::<GpuOp>().unwrap()).map(black_box).count()
        })
    });
}

/// Records of commands that hold this many bytes, and are thrown away at the other end.
struct Records(u32);

impl Source for Records {
    fn begin(&mut self, channel: usize) -> Header {
        Header { used: if channel == 0 { self.0 } else { 0 }, ..Header::default() }
    }

    fn read(&mut self, _: usize, _: usize, into: &mut [u8]) {
        into.fill(1);
    }

    fn end(&mut self, _: usize) {}
}

impl Sink for Records {
    fn begin(&mut self, _: usize, _: &Header) -> bool {
        true
    }

    fn write(&mut self, _: usize, _: usize, bytes: &[u8]) {
        black_box(bytes);
    }

    fn end(&mut self, _: usize, _: &Header) {}
}

/// A tick's datagrams at the default rate, sealed and opened again. The path acknowledges itself. Padding
/// should take as long as content.
fn seal(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("seal");
    let params = SessionParams::default();
    let path = Path::new(&params, 1, 0, Direction::Up);
    let route = Route::unlimited(&params, Transport::Datagrams);
    let secret = PathSecret(Box::new(Key([1; 32])));
    for (name, used) in [("content", params.schedule.commands.record), ("padding", 0)] {
        let mut sender = Sender::<HostCipher>::new(path.clone(), &route, &secret).unwrap();
        let mut receiver = Receiver::<HostCipher>::new(path.clone(), &route, &secret).unwrap();
        let mut feedback = Feedback::default();
        let mut link = LinkState::new(&params, Direction::Up);
        let mut governor = Governor::new(0, params.length);
        let mut records = Records(used);
        let mut now = Duration::ZERO;
        let mut burst = Vec::new();
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                sender.on_feedback(&mut feedback);
                sender.poll(now, Duration::MAX).unwrap();
                sender.consult(now, &mut feedback, &mut link, &mut governor);
                sender.seal(&mut records);
                sender.on_sent(now);
                sender.burst().datagrams.clone_into(&mut burst);
                for datagram in burst.chunks_mut(DATAGRAM_BYTES) {
                    let arrival = receiver.on_datagram(datagram, &mut records).unwrap().unwrap();
                    receiver.publish(&arrival, (now, 0), &mut feedback, &mut link);
                }
                now += path.ticks.period;
            })
        });
    }
}

/// Messages from one thread to another, which never waits for an answer.
fn rings(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for len in [64, RECORDS[0] as usize, RECORDS[1] as usize] {
        let file = ring((8 << 20) / len, len).unwrap();
        let message = vec![1; len];
        let mut producer = Producer::open(&file).unwrap();
        let mut consumer = Consumer::open(&file).unwrap();
        let reader = std::thread::spawn(move || {
            while consumer.peek(None).is_ok() {
                consumer.pop();
            }
        });
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::from_parameter(len), |bencher| {
            bencher.iter(|| {
                producer.reserve(len, None).unwrap().unwrap().copy_from(&message[..]);
                producer.commit(len);
            })
        });
        drop(producer);
        reader.join().unwrap();
    }
}

criterion_group!(benches, pack, seal, rings);
criterion_main!(benches);
