//! Reads the DIMACS shortest-path format: `c` comment lines, one `p sp NODES ARCS` line, and then
//! an `a FROM TO LENGTH` line for each arc.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use evenbeat_graph_workload::{Arc, ArcList};

pub fn read(path: &Path) -> Result<ArcList> {
    let mut list = ArcList { nodes: 0, arcs: Vec::new() };
    // The number of the `p` line, and the arcs that it declares.
    let mut declared = None;
    for (line, place) in BufReader::new(File::open(path)?).split(b'\n').zip(1_u64..) {
        let line = line?;
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let words: Vec<_> =
            text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
        take(&words, place, &mut list, &mut declared).with_context(|| format!("line {place}"))?;
    }
    let (place, arcs) = declared.context("there is no `p sp NODES ARCS` line")?;
    ensure!(
        list.arcs.len() == arcs,
        "line {place}: declares {arcs} arcs, but {} follow",
        list.arcs.len()
    );
    Ok(list)
}

pub fn number(word: &[u8], what: &str, range: RangeInclusive<u32>) -> Result<u32> {
    let number = str::from_utf8(word)
        .ok()
        .and_then(|word| word.parse().ok())
        .filter(|number| range.contains(number));
    number.with_context(|| {
        format!("{what} must be a whole number from {} to {}", range.start(), range.end())
    })
}

fn take(
    words: &[&[u8]],
    place: u64,
    list: &mut ArcList,
    declared: &mut Option<(u64, usize)>,
) -> Result<()> {
    match (words, *declared) {
        ([] | [[b'c', ..], ..], _) => {}
        ([b"p", b"sp", nodes, arcs], None) => {
            list.nodes = number(nodes, "the number of nodes", 1..=u32::MAX / 2)?;
            *declared = Some((place, number(arcs, "the number of arcs", 0..=u32::MAX)? as usize));
        }
        ([b"p", ..], None) => bail!("expected `p sp NODES ARCS`"),
        ([b"p", ..], Some(_)) => bail!("a second `p` line"),
        ([b"a", ..], None) => bail!("an arc before the `p sp NODES ARCS` line"),
        ([b"a", tail, head, weight], Some((_, arcs))) => {
            ensure!(list.arcs.len() < arcs, "more arcs than the {arcs} that the `p` line declares");
            let node = |word| number(word, "a node", 1..=list.nodes).map(|node| node - 1);
            let arc = Arc {
                tail: node(tail)?,
                head: node(head)?,
                weight: number(weight, "a length", 0..=u32::MAX)?,
            };
            list.arcs.push(arc);
        }
        ([b"a", ..], Some(_)) => bail!("expected `a FROM TO LENGTH`"),
        _ => bail!("expected a line that starts with `c`, `p` or `a`"),
    }
    Ok(())
}
