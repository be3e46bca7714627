//! Making a graph ready to launch: sorting it, spreading it over strands, and encoding its cached graph.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use evenbeat_core::cached_graph::Draft;
use evenbeat_core::device::{GpuId, Launch, ModuleId};
use evenbeat_core::graph::{Body, Graphs, Plan};
use evenbeat_core::program::GpuOp;

fn instantiate(criterion: &mut Criterion) {
    let launch =
        GpuOp::Launch(Launch::plain(ModuleId(0), 0, [64, 1, 1], [256, 1, 1], vec![0; 32].into()));
    let mut group = criterion.benchmark_group("instantiate");
    // Each node waits for those that are these many places before it.
    for (name, reaches) in [("chain", &[1][..]), ("mesh", &[7, 8, 9])] {
        for count in [10_000_usize, 100_000] {
            let mut graphs = Graphs::default();
            let mut nodes = Vec::new();
            let graph = graphs.create().unwrap();
            for at in 0..count {
                let before: Vec<_> = reaches
                    .iter()
                    .filter_map(|&reach| Some(nodes[at.checked_sub(reach)?]))
                    .collect();
                nodes.push(graphs.add(graph, &before, Body::Work(launch.clone())).unwrap());
            }
            group.throughput(Throughput::Elements(count as u64));
            group.bench_function(BenchmarkId::new(name, count), |bencher| {
                bencher.iter(|| {
                    let flat = graphs.flatten(graph).unwrap();
                    let plan = Plan::new(&flat, |_| Some(GpuId(0)));
                    let work = flat.nodes.iter().map(|node| Some((node.work.clone()?, true)));
                    Draft::new(&plan.tasks[0].spread, work)
                })
            });
        }
    }
}

criterion_group! { name = benches; config = Criterion::default().sample_size(10); targets = instantiate }
criterion_main!(benches);
