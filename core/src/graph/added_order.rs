//! Finds the tasks of a plan that hold up a node which does not depend on all of theirs.
//!
//! Take the nodes that run behind a task. Those of them that depend on none of the others must each have an
//! edge from every last node of the task. The rest then follow.

use super::Spread;
use crate::limits::STRANDS;

/// For each strand, the latest of some tasks.
type Clock = [Option<u32>; STRANDS];

/// Says of each task whether it does. `task_of` gives each node's, and `spread` is that of the tasks.
pub(super) fn holders(graph: &[&[u32]], task_of: &[u32], spread: &Spread) -> Vec<bool> {
    let task = |node: u32| task_of[node as usize] as usize;
    let ahead = ahead_of_each(spread);
    let mut is_last = vec![true; graph.len()];
    for (node, before) in (0..).zip(graph) {
        let inner = before.iter().filter(|&&earlier| task(earlier) == task(node));
        inner.for_each(|&earlier| is_last[earlier as usize] = false);
    }
    let mut last_nodes = vec![0; ahead.len()];
    (0..).zip(&is_last).for_each(|(node, &is_last)| last_nodes[task(node)] += usize::from(is_last));

    // A task holds a node up if it has an entry, and so do those of its strand after the one named there.
    let mut holds_after = vec![None::<Option<u32>>; ahead.len()];
    for (node, before) in (0..).zip(graph) {
        let tasks = || before.iter().map(|&earlier| task(earlier));
        for (strand, &latest) in ahead[task(node)].iter().enumerate() {
            let passed = tasks().map(|it| ahead[it][strand]).max().flatten();
            let direct = tasks().filter(|&it| spread.nodes[it].strand == strand).max();
            let has_every_edge = |&it: &usize| {
                let own = before.iter().filter(|&&node| task(node) == it && is_last[node as usize]);
                own.count() == last_nodes[it]
            };
            let needed = passed.max(direct.filter(has_every_edge).map(|it| it as u32));
            if let Some(holder) = latest.filter(|_| needed < latest) {
                let after = &mut holds_after[holder as usize];
                *after = Some(after.map_or(needed, |known| known.min(needed)));
            }
        }
    }

    let mut bounds = [Some(u32::MAX); STRANDS];
    let mut holds = vec![false; ahead.len()];
    for (task, placement) in spread.nodes.iter().enumerate().rev() {
        let bound = &mut bounds[placement.strand];
        *bound = holds_after[task].map_or(*bound, |after| after.min(*bound));
        holds[task] = Some(task as u32) > *bound;
    }
    holds
}

/// The tasks that end before each starts.
fn ahead_of_each(spread: &Spread) -> Vec<Clock> {
    let mut all = Vec::<Clock>::new();
    let mut ends = Clock::default();
    for (task, placement) in (0..).zip(&spread.nodes) {
        let mut ahead = placement.waits;
        ahead[placement.strand] = ends[placement.strand].replace(task);
        for earlier in ahead.into_iter().flatten() {
            ahead = std::array::from_fn(|strand| ahead[strand].max(all[earlier as usize][strand]));
        }
        all.push(ahead);
    }
    all
}
