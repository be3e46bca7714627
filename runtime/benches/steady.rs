//! The CPU's work for each launch and each record: packing, sealing, and the rings.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use evenbeat_core::codec::{Inbox, Outbox};
use evenbeat_core::device::{Direction, Key, Launch, ModuleId};
use evenbeat_core::flow::{EndSignal, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::program::GpuOp;
use evenbeat_core::record::Header;
use evenbeat_ipc::{Consumer, Producer, ring};
use evenbeat_runtime::HostCipher;

const LAUNCHES: u64 = 100;
const RECORDS: [u32; 2] = [16 << 10, 1 << 20];

/// Launches into a record's body, and out again.
fn pack(criterion: &mut Criterion) {
    let launch = Launch::plain(ModuleId(0), 0, [64, 1, 1], [256, 1, 1], vec![0; 64].into());
    let launch = GpuOp::Launch(launch);
    let mut outbox = Outbox::default();
    let mut inbox = Inbox::default();
    let mut group = criterion.benchmark_group("pack");
    group.throughput(Throughput::Elements(LAUNCHES)).bench_function("launches", |bencher| {
        bencher.iter(|| {
            (0..LAUNCHES).for_each(|_| outbox.push(&launch));
            outbox.take(usize::MAX, |bytes| inbox.extend(bytes));
            std::iter::from_fn(|| inbox.pop::<GpuOp>().unwrap()).map(black_box).count()
        })
    });
}

/// A record of data up, with the copy that is kept for resuming. Cover should take as long.
fn seal(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("seal");
    for len in RECORDS {
        let mut params = SessionParams::default();
        params.schedule.up.record = len;
        let flow = params.flow(Connection::Data(0), Direction::Up);
        let secrets =
            FlowSecrets::derive::<HostCipher>(&Key([1; 32]), 0, flow.connection, flow.direction);
        group.throughput(Throughput::Bytes(len.into()));
        for (name, used) in [("content", len), ("cover", 0)] {
            let mut sender = Sender::<HostCipher>::new(flow, &secrets).unwrap();
            let mut record = vec![1; flow.record_bytes()];
            let header = Header { used, ..Header::default() };
            group.bench_function(BenchmarkId::new(name, len), |bencher| {
                bencher.iter(|| {
                    let end = EndSignal { closing: false, last: false, failure: None };
                    black_box(sender.finish(Duration::ZERO, header, end, &mut record));
                })
            });
        }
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
