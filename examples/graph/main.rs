//! BFS and SSSP from node 1, and PageRank, through the Rust API, each checked against the CPU.
//! It has the kernels, the input and the output of `graph.hip`. With several GPUs, the two searches
//! are spread over them.
//!
//! ```text
//! cargo build --release --bins --example graph
//! target/release/evenbeat run -- target/release/examples/graph FILE.gr
//! target/release/evenbeat run -- target/release/examples/graph --grid NODES
//! ```

mod dimacs;
mod several;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use evenbeat::Session;
use evenbeat_graph_workload::{ArcList, Graph, PAGERANK_STEPS, Remote, Solver, cpu};

use self::several::Fleet;

const SOURCE: u32 = 0;

fn main() -> ExitCode {
    // The code is loaded before the input is read, so that it falls in the opening phase.
    let outcome = Session::inherit().map_err(Into::into).and_then(|session| {
        let gpu = Remote::new(session.gpu())?;
        let fleet = (session.gpus().len() > 1).then(|| Fleet::new(&session)).transpose()?;
        Ok(input().map(|list| solve(&gpu, fleet.as_ref(), &list)))
    });
    let (status, error) = match outcome {
        Ok(Ok(Ok(right))) => return ExitCode::from(u8::from(!right)),
        Ok(Err(bad_input)) => (2, bad_input),
        Ok(Ok(Err(error))) | Err(error) => (1, error),
    };
    eprintln!("graph: {error:#}");
    ExitCode::from(status)
}

fn input() -> Result<ArcList> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [flag, nodes] if flag == "--grid" => Ok(ArcList::road_grid(dimacs::number(
            nodes.as_encoded_bytes(),
            "NODES",
            1..=u32::MAX / 4,
        )?)),
        [path] if !path.as_encoded_bytes().starts_with(b"-") => {
            dimacs::read(path.as_ref()).with_context(|| path.display().to_string())
        }
        _ => bail!("usage: graph FILE.gr | graph --grid NODES"),
    }
}

fn solve(gpu: &Remote, fleet: Option<&Fleet>, list: &ArcList) -> Result<bool> {
    println!("graph: {} nodes, {} arcs", list.nodes, list.arcs.len());
    let graph = Graph::new(list, false);
    let reversed = Graph::new(list, true);
    let solver = Solver::new(gpu, &graph)?;

    let levels = fleet.map_or_else(|| solver.bfs(SOURCE), |fleet| fleet.bfs(&graph, SOURCE))?;
    describe_search("bfs", &levels, u32::MAX);
    let bfs = verdict(cpu::first_difference(&levels, &cpu::bfs(&graph, SOURCE)));

    let distances =
        fleet.map_or_else(|| solver.sssp(SOURCE), |fleet| fleet.sssp(&graph, SOURCE))?;
    describe_search("sssp", &distances, u64::MAX);
    let sssp = verdict(cpu::first_difference(&distances, &cpu::sssp(&graph, SOURCE)));

    let ranks = solver.pagerank(&reversed)?;
    let top =
        (0..ranks.len()).fold(0, |top, node| if ranks[node] > ranks[top] { node } else { top });
    print!(
        "pagerank: after {PAGERANK_STEPS} steps the highest is node {} at {:.5e}",
        top + 1,
        ranks[top]
    );
    Ok(verdict(cpu::first_wrong_rank(&ranks, &cpu::pagerank(&graph))) && bfs && sssp)
}

fn describe_search<T: Copy + Ord + Into<u64>>(name: &str, values: &[T], unreached: T) {
    let reached = || values.iter().enumerate().filter(|&(_, &value)| value != unreached);
    let (node, value) = reached()
        .rev()
        .max_by_key(|&(_, value)| value)
        .map_or((0, 0), |(node, &value)| (node, value.into()));
    print!(
        "{name}: {} reached from node {}, the farthest is node {} at {value}",
        reached().count(),
        SOURCE + 1,
        node + 1
    );
}

fn verdict(wrong: Option<usize>) -> bool {
    match wrong {
        None => println!("; matches the CPU"),
        Some(node) => println!("; DIFFERS from the CPU at node {}", node + 1),
    }
    wrong.is_none()
}
