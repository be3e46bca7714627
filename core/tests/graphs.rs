//! Graphs keep their edges through flattening, planning and spreading, however strands interleave.

use std::collections::{BTreeMap, BTreeSet};

use evenbeat_core::device::GpuId;
use evenbeat_core::graph::{Body, GraphError, GraphId, Graphs, Mismatch, NodeId, Plan, Spread};
use evenbeat_core::limits::STRANDS;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Work is only the GPU that can do it alone.
type Store = Graphs<Option<GpuId>>;

/// For each graph, each node's kind and the earlier nodes that it waits for. A node of kind 0 holds
/// the graph before its own, and the last graph is the outermost.
fn recipes() -> impl Strategy<Value = Vec<Vec<(u8, Vec<usize>)>>> {
    let node = (0..12_u8, prop::collection::vec(0..64_usize, 0..4));
    prop::collection::vec(prop::collection::vec(node, 0..14), 1..4)
}

fn build(recipe: &[Vec<(u8, Vec<usize>)>]) -> (Store, GraphId) {
    let mut store = Store::default();
    let mut inner = store.create().unwrap();
    for nodes in recipe {
        let graph = store.create().unwrap();
        let mut ids = Vec::new();
        for (kind, _) in nodes {
            let body = match kind {
                0 => Body::Child(inner),
                1 => Body::Empty,
                2 => Body::Work(None),
                3 => Body::Work(Some(GpuId(1))),
                _ => Body::Work(Some(GpuId(0))),
            };
            ids.push(store.add(graph, &[], body).unwrap());
        }
        // Edges lead from newer nodes to older ones, so the order of making them is no help.
        for (index, (_, before)) in nodes.iter().enumerate().skip(1) {
            let before: BTreeSet<_> =
                before.iter().map(|at| (ids[index], ids[at % index])).collect();
            store.connect(graph, &Vec::from_iter(before)).unwrap();
        }
        inner = graph;
    }
    (store, inner)
}

/// Strands of a spread, which take turns in any order that their waits allow.
struct Run<'a> {
    spread: &'a Spread,
    done: Vec<bool>,
}

impl<'a> Run<'a> {
    fn new(spread: &'a Spread) -> Self {
        Self { spread, done: vec![false; spread.nodes.len()] }
    }

    fn ready(&self) -> Vec<usize> {
        let next = |strand| {
            (0..self.done.len())
                .find(|&at| !self.done[at] && self.spread.nodes[at].strand == strand)
        };
        let may_run = |&at: &usize| {
            let mut waits =
                self.spread.nodes[at].waits.iter().flatten().map(|&other| other as usize);
            waits.all(|other| self.done[other] && self.spread.nodes[other].awaited)
        };
        (0..self.spread.strands).filter_map(next).filter(may_run).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::with_cases(400) })]

    #[test]
    fn every_interleaving_respects_every_edge(recipe in recipes(), choices in prop::collection::vec(0..840_usize, 50)) {
        let (store, graph) = build(&recipe);
        let flat = store.flatten(graph).unwrap();
        let plan = Plan::new(&flat, |gpu| *gpu);
        let mut outer = Run::new(&plan.spread);
        let mut inner: Vec<_> = plan.tasks.iter().map(|task| Run::new(&task.spread)).collect();
        let mut times = BTreeMap::<NodeId, Vec<usize>>::new();
        for (time, choice) in choices.iter().cycle().take(flat.nodes.len()).enumerate() {
            let ready: Vec<_> = outer.ready().into_iter().flat_map(|task| inner[task].ready().into_iter().map(move |at| (task, at))).collect();
            prop_assert!(!ready.is_empty(), "it is stuck");
            let (task, at) = ready[choice % ready.len()];
            inner[task].done[at] = true;
            outer.done[task] = !inner[task].done.contains(&false);
            let node = &flat.nodes[plan.tasks[task].nodes[at] as usize];
            prop_assert!(node.work.is_none_or(|gpu| gpu == plan.tasks[task].gpu));
            times.entry(node.id).or_default().push(time);
        }
        // A node's time runs from the first to the last of all that is nested in it.
        let span = |node| {
            let nested = match store.node(node).unwrap().body {
                Body::Child(child) => store.family(child).unwrap(),
                _ => Vec::new(),
            };
            let all = nested.into_iter().flat_map(|graph| store.nodes(graph).unwrap()).chain([node]);
            let all: Vec<_> = all.flat_map(|node| times[&node].clone()).collect();
            (*all.iter().min().unwrap(), *all.iter().max().unwrap())
        };
        for graph in store.family(graph).unwrap() {
            prop_assert!(store.nodes(graph).unwrap().all(|node| times.contains_key(&node)));
            for (first, then) in store.edges(graph).unwrap() {
                prop_assert!(span(first).1 < span(then).0);
            }
        }
    }

    #[test]
    fn a_task_holds_others_exactly_if_a_node_behind_it_is_free_of_one_of_its_own(recipe in recipes()) {
        let (store, graph) = build(&recipe[..1]);
        let flat = store.flatten(graph).unwrap();
        let plan = Plan::new(&flat, |gpu| *gpu);
        let of_nodes = ancestors(flat.nodes.iter().map(|node| node.before.clone()));
        let placements = &plan.spread.nodes;
        let of_tasks = ancestors(placements.iter().enumerate().map(|(task, placement)| {
            let own = (0..task as u32).filter(|&it| placements[it as usize].strand == placement.strand);
            own.chain(placement.waits.into_iter().flatten()).collect()
        }));
        for (index, task) in (0..).zip(&plan.tasks) {
            let behind = plan.tasks.iter().zip(&of_tasks).filter(|(_, ahead)| ahead.contains(&index));
            let is_free = |&node: &u32| task.nodes.iter().any(|own| !of_nodes[node as usize].contains(own));
            prop_assert_eq!(task.holds_others, behind.flat_map(|(it, _)| &it.nodes).any(is_free));
        }
    }

    #[test]
    fn a_duplicate_has_the_shape_of_its_original(recipe in recipes()) {
        let (mut store, graph) = build(&recipe);
        let copy = store.duplicate(graph).unwrap();
        let counterpart = |node| store.copy_of(node, copy).unwrap();
        let edges = store.edges(graph).unwrap().into_iter().map(|(first, then)| (counterpart(first), counterpart(then)));
        prop_assert_eq!(edges.collect::<Vec<_>>(), store.edges(copy).unwrap());
        let flat = store.flatten(graph).unwrap();
        store.destroy(graph).unwrap();
        prop_assert_eq!(flat.compare(0..flat.nodes.len(), &store.flatten(copy).unwrap(), PartialEq::eq), Ok(()));
    }
}

fn ancestors(graph: impl Iterator<Item = Vec<u32>>) -> Vec<BTreeSet<u32>> {
    let mut all = Vec::<BTreeSet<u32>>::new();
    for before in graph {
        let further = before.iter().flat_map(|&it| all[it as usize].clone());
        all.push(further.chain(before.clone()).collect());
    }
    all
}

fn spread(graph: &[&[u32]]) -> Spread {
    Spread::new(graph.iter().copied())
}

fn waits(spread: &Spread) -> Vec<Vec<u32>> {
    spread.nodes.iter().map(|node| node.waits.iter().flatten().copied().collect()).collect()
}

#[test]
fn a_join_waits_only_for_the_latest_node_of_each_other_strand() {
    // Two chains of two, and a node after all four. The last adds nothing that it lacks.
    let spread = spread(&[&[], &[], &[0], &[1], &[0, 1, 2, 3], &[0, 2, 4]]);
    assert_eq!(spread.nodes.iter().map(|node| node.strand).collect::<Vec<_>>(), [0, 1, 0, 1, 1, 1]);
    assert_eq!(waits(&spread), [vec![], vec![], vec![], vec![], vec![2], vec![]]);
}

#[test]
fn a_chain_takes_one_strand_and_a_fan_no_more_than_there_are() {
    assert_eq!(spread(&[&[], &[0], &[0, 1], &[2]]).strands, 1);
    let fan = spread(&[[&[][..]].as_slice(), &[&[0][..]; 100]].concat());
    assert_eq!((fan.strands, waits(&fan).concat().len()), (STRANDS, STRANDS - 1));
}

#[test]
fn only_branches_that_share_a_strand_add_order() {
    let fan = |width| spread(&[[&[][..]].as_slice(), &vec![&[0][..]; width]].concat()).adds_order;
    assert_eq!([1, STRANDS, STRANDS + 1].map(fan), [false, false, true]);
    assert!(!spread(&[&[], &[0], &[0], &[1, 2], &[3], &[3], &[4, 5]]).adds_order);
}

#[test]
fn four_branches_with_nodes_that_need_the_process_do_not_hold_each_other() {
    for (branches, holds) in [(2, false), (STRANDS, false), (STRANDS + 1, true)] {
        let mut store = Store::default();
        let graph = store.create().unwrap();
        for _ in 0..branches {
            let mut last = None;
            for gpu in [Some(GpuId(0)), Some(GpuId(0)), None].repeat(20) {
                last = Some(store.add(graph, last.as_slice(), Body::Work(gpu)).unwrap());
            }
        }
        let plan = Plan::new(&store.flatten(graph).unwrap(), |gpu| *gpu);
        assert_eq!(plan.tasks.iter().any(|task| task.holds_others), holds);
    }
}

#[test]
fn stale_handles_bad_edges_and_cycles_are_errors() {
    let mut store = Store::default();
    let [graph, other] = [(); 2].map(|()| store.create().unwrap());
    let [a, b, c] = [(); 3].map(|()| store.add(graph, &[], Body::Empty).unwrap());
    assert_eq!(store.add(other, &[a], Body::Empty), Err(GraphError::NoNode));
    assert_eq!(store.add(graph, &[a, a], Body::Empty), Err(GraphError::BadEdge));
    assert_eq!(store.connect(graph, &[(a, b), (c, c)]), Err(GraphError::BadEdge));
    assert_eq!(store.disconnect(graph, &[(a, b)]), Err(GraphError::NoEdge));
    store.connect(graph, &[(a, b), (b, c), (c, b)]).unwrap();
    assert_eq!(store.flatten(graph).err(), Some(GraphError::Cycle));
    let holder = store.add(other, &[], Body::Child(graph)).unwrap();
    assert_eq!(store.flatten(other).err(), Some(GraphError::Cycle));
    let Body::Child(child) = store.node(holder).unwrap().body else { panic!() };
    assert_eq!(store.destroy(child), Err(GraphError::Child));
    store.remove(c).unwrap();
    assert_eq!((store.roots(graph), store.leaves(graph)), (Ok(vec![a]), Ok(vec![b])));
    assert_eq!(store.remove(c), Err(GraphError::NoNode));
    store.destroy(other).unwrap();
    assert_eq!(store.roots(child), Err(GraphError::NoGraph));
}

#[test]
fn another_shape_or_kind_is_named() {
    let flat = |nodes: &[(u8, Vec<usize>)]| {
        let (store, graph) = build(&[nodes.into()]);
        store.flatten(graph).unwrap()
    };
    let old = flat(&[(4, vec![]), (4, vec![0])]);
    let compare = |nodes| old.compare(0..2, &flat(nodes), PartialEq::eq);
    let one = [(4, vec![])];
    let unjoined = [(4, vec![]), (4, vec![])];
    let changed = [(2, vec![]), (4, vec![0])];
    assert_eq!(compare(&one), Err(Mismatch::Shape(None)));
    assert!(matches!(compare(&unjoined), Err(Mismatch::Shape(Some(_)))));
    assert!(matches!(compare(&changed), Err(Mismatch::Kind(_))));
}

#[test]
fn deep_nesting_needs_no_stack() {
    let work = || {
        let mut store = Store::default();
        let top = store.create().unwrap();
        let empty = store.create().unwrap();
        let mut graph = top;
        for _ in 0..20_000 {
            let node = store.add(graph, &[], Body::Child(empty)).unwrap();
            let Body::Child(child) = store.node(node).unwrap().body else { panic!() };
            graph = child;
        }
        store.add(graph, &[], Body::Work(None)).unwrap();
        let copy = store.duplicate(top).unwrap();
        assert_eq!(Plan::new(&store.flatten(copy).unwrap(), |gpu| *gpu).tasks.len(), 3);
        assert_eq!(
            store.dot(copy, |_| "a \"b\"\n".into()).unwrap().matches(r#""a \"b\" ""#).count(),
            1
        );
        assert_eq!(store.destroy(copy), Ok(vec![None]));
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn(work).unwrap().join().unwrap();
}
