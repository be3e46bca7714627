//! A tag's publication against the kernel that then reads its slot.
//!
//! The steps of each model are read from the shipped code, in the order in which they stand there:
//! from the PTX, and from the machine code for gfx942. The other AMD targets are built from the
//! same lines of source, but their code does not show a release.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::{fs, iter};

use evenbeat_kernels::Kernel;
use evenbeat_loom::{assert_caught, explore, flaw};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, fence};
use loom::thread;

const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels");

/// Each kernel that publishes, with its blocks and the threads of each, and one that then reads.
const MEETINGS: [(Kernel, u32, usize, Kernel); 5] = [
    (Kernel::Progress, 1, 1, Kernel::Seal),
    (Kernel::CopyOut, 1, 2, Kernel::Seal),
    (Kernel::CopyOut, 2, 2, Kernel::Seal),
    (Kernel::Open, 1, 2, Kernel::CopyIn),
    (Kernel::Open, 2, 2, Kernel::CopyIn),
];

/// What an instruction means to other compute units.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Read,
    Write,
    Barrier,
    Fence(Ordering),
    /// Counts a block as finished. Only the last goes on.
    Count,
    Publish(Ordering),
    /// Reads the tag, and goes on only if it is there.
    Check(Ordering),
}

fn ptx_step(words: &[&str]) -> Option<Step> {
    Some(match words.first()?.split('.').collect::<Vec<_>>()[..] {
        ["st", "release", "gpu" | "sys", ..] => Step::Publish(Release),
        ["st", "release" | "relaxed", ..] => Step::Publish(Relaxed),
        ["ld", "acquire", "gpu" | "sys", ..] => Step::Check(Acquire),
        ["ld", "acquire" | "relaxed", ..] => Step::Check(Relaxed),
        ["fence", "acq_rel" | "sc", "gpu;" | "sys;"] => Step::Fence(AcqRel),
        ["atom", "global", "add", "u32"] => Step::Count,
        ["bar", "sync"] => Step::Barrier,
        ref parts if parts.iter().any(|part| matches!(*part, "param" | "shared" | "local")) => {
            None?
        }
        ["ld", ..] => Step::Read,
        ["st", ..] => Step::Write,
        _ => None?,
    })
}

/// `sc1` makes an access reach the whole GPU. Writing back the cache releases, and invalidating it
/// acquires.
fn amd_step(words: &[&str]) -> Option<Step> {
    let name = words.first()?.trim_start_matches("global_").trim_start_matches("flat_");
    Some(match (name, words.contains(&"sc1")) {
        ("store_dwordx2", true) => Step::Publish(Relaxed),
        ("load_dwordx2", true) => Step::Check(Relaxed),
        ("buffer_wbl2", true) => Step::Fence(Release),
        ("buffer_inv", true) => Step::Fence(Acquire),
        ("atomic_add", _) => Step::Count,
        ("s_barrier", _) => Step::Barrier,
        _ if name.starts_with("load_") => Step::Read,
        _ if name.starts_with("store_") => Step::Write,
        _ => None?,
    })
}

/// The built code for a target, as text. A flaw, `OLD=>NEW`, is first made in a copy of the source.
fn listing(target: &str) -> String {
    let copy = tempfile::tempdir().unwrap();
    let mut folder = Path::new(KERNELS).join("code");
    if let Some((old, new)) = flaw().as_ref().and_then(|flaw| flaw.split_once("=>")) {
        folder = copy.path().into();
        for file in fs::read_dir(Path::new(KERNELS).join("src")).unwrap().map(Result::unwrap) {
            let source = fs::read_to_string(file.path()).unwrap();
            fs::write(folder.join(file.file_name()), source.replace(old, new)).unwrap();
        }
        let mut build = Command::new(Path::new(KERNELS).join("build.sh"));
        output(build.arg(folder.join("builtins.hip")).arg(&folder).arg(target));
    }
    if target == "ptx" {
        return fs::read_to_string(folder.join("builtins.ptx")).unwrap();
    }
    let file = folder.join(format!("builtins.{target}.hsaco"));
    output(Command::new("llvm-objdump-19").arg("-d").arg(file))
}

fn output(command: &mut Command) -> String {
    let output = command.output().expect("these tests need clang-19, lld-19 and llvm-19");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn steps(listing: &str, kernel: Kernel, step: fn(&[&str]) -> Option<Step>) -> Vec<Step> {
    let is_start = |line: &str| line.contains(".entry ") || line.ends_with(">:");
    let names_it = |line: &str| line.split([' ', '<', '>', '(']).any(|word| word == kernel.name());
    let lines = listing.lines().skip_while(|line| !(is_start(line) && names_it(line)));
    let lines = lines.skip(1).take_while(|line| !is_start(line));
    let mut steps: Vec<_> =
        lines.filter_map(|line| step(&line.split_whitespace().collect::<Vec<_>>())).collect();
    steps.dedup();
    steps
}

/// Leaves out the meeting of blocks, as the open kernel does when it has only one: the count, and
/// the fences from the last barrier up to the one that acquires the other blocks' writes.
fn alone(steps: &[Step]) -> Vec<Step> {
    let last = |wanted: fn(&Step) -> bool| steps.iter().rposition(wanted).unwrap_or(0);
    let start = last(|step| *step == Step::Barrier);
    let end = last(|step| matches!(step, Step::Fence(Acquire | AcqRel) | Step::Count));
    [&steps[..=start], &steps[start.max(end) + 1..]].concat()
}

struct Slot {
    /// What each thread writes.
    words: Vec<UnsafeCell<()>>,
    finished: AtomicU32,
    tag: AtomicU32,
}

// SAFETY: the cells hold nothing. They only tell loom who touches them.
unsafe impl Sync for Slot {}

/// Runs a block's first thread. The others only write, and end at its last barrier.
fn publish(slot: &Arc<Slot>, steps: &[Step], blocks: u32, words: std::ops::Range<usize>) {
    let write = |slot: &Slot, word: usize| slot.words[word].with_mut(drop);
    let spawn = |(slot, word): (Arc<Slot>, _)| thread::spawn(move || write(&slot, word));
    let mut others: Vec<_> =
        iter::repeat(slot).cloned().zip(words.clone()).skip(1).map(spawn).collect();
    let last_barrier = steps.iter().rposition(|step| *step == Step::Barrier);
    for (index, step) in steps.iter().enumerate() {
        match *step {
            Step::Write => write(slot, words.start),
            Step::Barrier if Some(index) == last_barrier => {
                others.drain(..).for_each(|other| other.join().unwrap());
            }
            Step::Fence(order) => fence(order),
            Step::Count if slot.finished.fetch_add(1, Relaxed) + 1 < blocks => return,
            Step::Publish(order) => slot.tag.store(1, order),
            _ => {}
        }
    }
}

fn read(slot: &Slot, steps: &[Step]) {
    for step in steps {
        match *step {
            Step::Check(order) if slot.tag.load(order) == 0 => return,
            Step::Fence(order) => fence(order),
            Step::Read => slot.words.iter().for_each(|word| word.with(drop)),
            _ => {}
        }
    }
}

fn check(target: &str, step: fn(&[&str]) -> Option<Step>) {
    let listing = listing(target);
    for (publisher, blocks, threads, reader) in MEETINGS {
        let [mut writes, reads] = [publisher, reader].map(|kernel| steps(&listing, kernel, step));
        if (publisher, blocks) == (Kernel::Open, 1) {
            writes = alone(&writes);
        }
        // A block that copies to a slot is one wave. On AMD that has no barrier, since its threads run as
        // one and its fences cover them all.
        let threads = if publisher == Kernel::CopyOut && target != "ptx" { 1 } else { threads };
        println!("{publisher:?} on {blocks} blocks: {writes:?}\n{reader:?}: {reads:?}");
        let publishes = writes.iter().any(|step| matches!(step, Step::Publish(_)));
        assert!(publishes && writes.contains(&Step::Write) && reads.contains(&Step::Read));
        explore(2, move || {
            let words = (0..blocks as usize * threads).map(|_| UnsafeCell::new(())).collect();
            let slot = Arc::new(Slot { words, finished: 0.into(), tag: 0.into() });
            for first in (0..slot.words.len()).step_by(threads) {
                let slot = slot.clone();
                let writes = writes.clone();
                thread::spawn(move || publish(&slot, &writes, blocks, first..first + threads));
            }
            read(&slot, &reads);
        });
    }
}

#[test]
fn on_nvidia_a_tag_shows_only_after_its_data() {
    check("ptx", ptx_step);
}

#[test]
fn on_amd_a_tag_shows_only_after_its_data() {
    check("gfx942", amd_step);
}

#[test]
fn a_kernel_that_is_built_with_a_weaker_order_is_caught() {
    let nvidia = "on_nvidia_a_tag_shows_only_after_its_data";
    let amd = "on_amd_a_tag_shows_only_after_its_data";
    for (test, flaw) in [
        (amd, "value, __ATOMIC_RELEASE=>value, __ATOMIC_RELAXED"),
        (amd, "word, __ATOMIC_ACQUIRE=>word, __ATOMIC_RELAXED"),
        (amd, "__ATOMIC_ACQ_REL, \"agent\"=>__ATOMIC_ACQ_REL, \"workgroup\""),
        (nvidia, "st.release=>st.relaxed"),
        (nvidia, "ld.acquire=>ld.relaxed"),
        (nvidia, "fence.acq_rel.gpu=>fence.acq_rel.cta"),
    ] {
        assert_caught(test, flaw, "Causality violation");
    }
}
