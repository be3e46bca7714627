//! Runs a kernel with a trace, and compares what the timing of two runs could show.

use std::collections::BTreeSet;
use std::time::Duration;

use evenbeat_backend_sim::{AddressSpace, Arch, Dispatch, Machine, TraceEvent};
use evenbeat_codeobj::CodeObject;

const CODE: u64 = 1 << 20;
const ARGUMENTS: u64 = 2 << 20;
/// The start of 4 MiB for kernels to work on.
pub const DATA: u64 = 3 << 20;

pub struct Traced<'a> {
    pub machine: Machine,
    object: CodeObject<'a>,
}

/// What an observer of time could tell two steps apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leak {
    Branch,
    Mask,
    Address,
    Bank,
    Conflict,
}

impl<'a> Traced<'a> {
    pub fn new(arch: Arch, code: &'a [u8]) -> Self {
        let mut machine = Machine::new(arch);
        let object = CodeObject::parse(code).unwrap();
        machine.memory.map(CODE, 6 << 20).unwrap();
        machine.load(&object, CODE).unwrap();
        Self { machine, object }
    }

    pub fn run(&mut self, name: &str, blocks: u32, threads: u32, args: &[u8]) -> Vec<TraceEvent> {
        let kernel = self.object.kernels.iter().find(|kernel| kernel.info.name == name).unwrap();
        let dispatch = Dispatch {
            descriptor: CODE + kernel.descriptor_addr,
            kernarg: ARGUMENTS,
            grid: [blocks * threads, 1, 1],
            block: [threads as u16, 1, 1],
            shared_bytes: kernel.info.shared_bytes,
            ..Dispatch::default()
        };
        self.machine.memory.write(ARGUMENTS, args).unwrap();
        self.machine.trace = Some(Vec::new());
        let mut run = self.machine.start(&dispatch).unwrap();
        assert!(self.machine.run(&mut run, u64::MAX, Duration::ZERO).unwrap());
        self.machine.trace.take().unwrap()
    }
}

/// The first step at which two runs could take different times, and why.
pub fn first_leak(arch: Arch, one: &[TraceEvent], other: &[TraceEvent]) -> Option<(usize, Leak)> {
    let banks = if arch == Arch::Gfx950 { 64 } else { 32 };
    let mut pairs = one.iter().zip(other).enumerate();
    let leak = pairs.find_map(|(index, (one, other))| Some((index, leak(banks, one, other)?)));
    leak.or((one.len() != other.len()).then_some((one.len().min(other.len()), Leak::Branch)))
}

fn leak(banks: usize, one: &TraceEvent, other: &TraceEvent) -> Option<Leak> {
    use TraceEvent::{Access, Instruction};
    match (one, other) {
        _ if one == other => None,
        (Instruction { pc, .. }, Instruction { pc: other, .. }) if pc == other => Some(Leak::Mask),
        (
            Access { space: AddressSpace::Shared, bytes, lanes },
            Access { space: AddressSpace::Shared, lanes: others, .. },
        ) => {
            let bank = |&(lane, addr): &(usize, u64)| (lane, addr % (4 * banks as u64));
            if !lanes.iter().map(bank).eq(others.iter().map(bank)) {
                return Some(Leak::Bank);
            }
            (rounds(banks, *bytes, lanes) != rounds(banks, *bytes, others))
                .then_some(Leak::Conflict)
        }
        (Access { .. }, Access { .. }) => Some(Leak::Address),
        _ => Some(Leak::Branch),
    }
}

/// For each group of lanes that is served together, the most words that it wants of one bank.
///
/// A group moves a word for each bank. Its lanes are neighbours, except in a read of 16 bytes. With
/// 32 banks that serves lanes 0 to 3 with 20 to 23, 4 to 7 with 16 to 19, and so on. With 64 it joins
/// the first of those groups to the fourth, and the second to the third. Both ways are counted.
fn rounds(banks: usize, bytes: u8, lanes: &[(usize, u64)]) -> Vec<usize> {
    let words = usize::from(bytes).div_ceil(4).next_power_of_two();
    let count = |group_of: &dyn Fn(usize) -> usize| {
        let words_at = |addr: u64| addr / 4..(addr + u64::from(bytes)).div_ceil(4);
        let wanted: BTreeSet<_> = lanes
            .iter()
            .flat_map(|&(lane, addr)| words_at(addr).map(move |word| (group_of(lane), word)))
            .collect();
        let mut groups = vec![vec![0; banks]; 2 * words];
        wanted.into_iter().for_each(|(group, word)| groups[group][word as usize % banks] += 1);
        groups.into_iter().flat_map(|banks| banks.into_iter().max())
    };
    let mut rounds: Vec<_> = count(&|lane| lane * words / banks).collect();
    if words == 4 {
        rounds.extend(count(&|lane| {
            let first = if lane & 16 == 0 { lane } else { lane ^ 20 };
            let group = first % 16 / 4;
            lane / 32 * 4 + if banks == 64 { group.min(3 - group) } else { group }
        }));
    }
    rounds
}

#[test]
fn wide_reads_conflict_in_either_grouping() {
    let conflicting = |banks: usize| -> Vec<_> {
        let worst = |lane| rounds(banks, 16, &[(0, 0), (lane, 4 * banks as u64)]).into_iter().max();
        (1..64).filter(|&lane| worst(lane) == Some(2)).collect()
    };
    assert_eq!(conflicting(64), (1..16).chain(20..28).collect::<Vec<_>>());
    assert_eq!(conflicting(32), [1, 2, 3, 4, 5, 6, 7, 20, 21, 22, 23]);
}
