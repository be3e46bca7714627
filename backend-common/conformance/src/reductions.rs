//! The reduction kernel.

use evenbeat_core::device::{Builtin, Element, Operation, Reduce, Reduction};

use crate::harness::{Harness, PROGRAM};

const MOST_RANKS: u64 = 5;

pub fn reductions_match_their_definition(harness: &mut Harness<'_>) {
    let most = harness.size.pick(70, 2000, 1 << 16);
    let stride = 8 * most;
    let [own, apart] = [(); 2].map(|()| harness.allocate(stride + 16));
    let others = harness.allocate(MOST_RANKS * stride);
    let factors = harness.allocate(MOST_RANKS * Reduce::FACTOR_BYTES);
    for (element, operation) in Element::ALL.iter().flat_map(|&e| Operation::ALL.map(|o| (e, o))) {
        let reduction = Reduction { element, operation };
        let count = most - harness.below(10);
        let ranks = 1 + harness.below(MOST_RANKS) as u8;
        let rank = harness.below(ranks.into()) as u8;
        let to = [own, apart][harness.below(2) as usize];
        let reduce = Reduce { reduction, count, ranks, rank, own, others, stride, factors, to };
        let len = count * element.bytes();
        let margin = harness.write_random(to.offset(len), 16);
        let place = |rank: u8| {
            let factor = elements(harness, element, 1);
            let input = elements(harness, element, count);
            harness.write(factors.offset(u64::from(rank) * Reduce::FACTOR_BYTES), &factor);
            harness.write(reduce.input(rank), &input);
            (input, element.read(&factor))
        };
        let inputs: Vec<_> = (0..ranks).map(place).collect();
        harness.run(PROGRAM, &Builtin::Reduce(reduce));
        harness.expect(to, &[reduction.apply(&inputs), margin].concat(), reduce);
    }
}

/// Most floats are near one, so that they round each other. The rest are tiny, huge or anything.
fn elements(harness: &mut Harness<'_>, element: Element, count: u64) -> Vec<u8> {
    let mut bytes = harness.bytes(count * element.bytes());
    for element in bytes.chunks_mut(element.bytes() as usize) {
        let top = element.last_mut().unwrap();
        match harness.below(8) {
            0 => *top &= 0x80,
            1 => *top |= 0x7c,
            2 => *top |= 0x7f,
            3 => {}
            _ => *top = *top & 0x80 | (0x3f + (*top & 1)),
        }
    }
    bytes
}
