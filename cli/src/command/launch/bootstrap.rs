//! The client's side of `bootstrap.sh`: from a shell on each node to an evenbeat that is running there.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;

use super::binary::{Binary, foreign_path};
use super::carrier::Carrier;
use super::messages::{RUNNING, VERSION};

const SCRIPT: &str = include_str!("bootstrap.sh");

/// Gives each node's [machine](super::direct::machine).
pub fn run(carrier: &Arc<Carrier>, is_attested: bool) -> Result<Vec<String>> {
    let archs = greet(carrier)?;
    let otherwise = if is_attested { "image" } else { "any" };
    let mut binaries = BTreeMap::new();
    for (node, arch) in archs.iter().enumerate() {
        if let Entry::Vacant(place) = binaries.entry(arch) {
            // What is copied is no part of the image that was measured.
            place.insert(if is_attested { None } else { Binary::find(arch)?.map(Arc::new) });
        }
        let wanted = binaries[arch].as_ref().map(|it| format!("{} {}", it.hash, it.bytes));
        carrier.tell(node, "find", wanted.as_deref().unwrap_or(otherwise))?;
    }
    let found = carrier.hear_from_all(archs.len(), "found", "look for evenbeat")?;
    for (arch, binary) in binaries {
        if archs.iter().zip(&found).any(|(its, found)| its == arch && found != "yes") {
            let binary = binary.with_context(|| why_none(arch, is_attested))?;
            copy(carrier, binary, archs.len())?;
        }
    }
    carrier.tell(0, "run", "")?;
    let doing = "run evenbeat, which needs a glibc as new as the one that it was built for";
    let machine = |words: String| {
        let (version, machine) = words.split_once(' ').unwrap_or((&words, ""));
        ensure!(version == VERSION, "the evenbeat there is of another version; install this one");
        Ok(machine.into())
    };
    carrier.hear_from_all(archs.len(), RUNNING, doing)?.into_iter().map(machine).collect()
}

/// Gives each node's architecture.
fn greet(carrier: &Arc<Carrier>) -> Result<Vec<String>> {
    carrier.write(|tunnel| tunnel.write(SCRIPT.as_bytes()))?;
    let first = carrier.await_first()?;
    let count = first.rest.split(' ').next().and_then(|count| count.parse().ok());
    let count = count.filter(|count| (1..=GPUS.into()).contains(count));
    let count = count.with_context(|| format!("a session has at most {GPUS} servers"))?;
    let doing = "start a shell in every task, each of which needs the standard streams";
    let arch = |hello: String| match hello.split(' ').collect::<Vec<_>>()[..] {
        [_, "Linux", arch] => Ok(printable(arch)),
        _ => bail!("a server must run Linux, and that is {}", printable(system_of(&hello))),
    };
    carrier.hear_from_rest(Some(first), count, "hello", doing)?.into_iter().map(arch).collect()
}

fn system_of(hello: &str) -> &str {
    hello.split_once(' ').map_or("unknown", |(_, system)| system)
}

/// Every node reads it, and those that lack it keep it.
fn copy(carrier: &Arc<Carrier>, binary: Arc<Binary>, nodes: usize) -> Result<()> {
    say!("copying evenbeat ({}) to {}", ByteSize(binary.bytes).display().iec(), carrier.name());
    carrier.tell(0, "copy", &format!("{} {}", binary.hash, binary.bytes))?;
    carrier.write(move |tunnel| binary.send(|block| tunnel.write(block)))?;
    carrier.hear_from_all(nodes, "copied", "take the binary").map(drop)
}

fn why_none(arch: &str, is_attested: bool) -> String {
    if is_attested {
        return "evenbeat is not on its PATH, and with --attest none is copied, since only the \
                image is measured"
            .into();
    }
    let path = foreign_path(arch).map(|path| format!(", or put that binary at {}", path.display()));
    let ours = std::env::consts::ARCH;
    format!(
        "it is {arch} and this evenbeat is for {ours}; install evenbeat there{}",
        path.unwrap_or_default()
    )
}
