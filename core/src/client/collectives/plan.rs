//! What moves where, for calls that have been matched.
//!
//! A GPU's lane serves each other GPU in turn, so a ring would use only one turn in each round. Here every
//! rank exchanges with every other. Inputs are always combined in the order of their ranks, so all get the
//! same bits, whatever the timing.

use std::iter::once;

use bytes::Bytes;

use super::groups::GroupId;
use crate::collective::{Call, FACTORS_BYTES, Factor, Kind};
use crate::device::{DeviceAddr, Extent, GpuId, Operation, Reduce, Reduction, Region};
use crate::program::GpuOp;
use crate::record::COPY_ALIGNMENT;

/// One rank's side of a matched call.
#[derive(Clone, Copy)]
pub(super) struct Party {
    pub(super) group: GroupId,
    pub(super) gpu: GpuId,
    pub(super) scratch: Extent,
    pub(super) call: Call,
}

/// Some steps towards one group's results, in their order.
pub(super) struct Flow {
    pub(super) target: GroupId,
    /// The GPU that its data comes from, or `None` for a reduction, which uses scratch memory.
    pub(super) origin: Option<GpuId>,
    /// The groups that it reads from.
    pub(super) sources: Vec<GroupId>,
    pub(super) steps: Box<dyn Iterator<Item = Step> + Send>,
}

#[derive(Clone)]
pub(super) enum Step {
    /// A piece from another GPU. It waits until its source has [produced](Self::Produced) `needs` bytes.
    Piece { source: GroupId, from: Region, to: DeviceAddr, needs: u64 },
    /// A piece that has been [buffered](super::buffers).
    Upload(Region, Bytes),
    /// Work within the target's GPU.
    Work(GpuOp),
    /// So many bytes of the target's share are ready for other ranks.
    Produced(u64),
    /// Waits until the target has sent so many bytes, since the next step may overwrite them.
    Sent(u64),
}

/// The parties are in the order of their ranks, or else a sender and a receiver.
pub(super) fn flows(parties: &[Party], piece: u64) -> Vec<Flow> {
    let Call { kind, bytes, .. } = parties[0].call;
    let ranked = || (0..).zip(parties.iter().copied());
    let at = |rank: u8| parties[usize::from(rank)];
    let block = |from: Party, read: u64, to: Party, written: u64| {
        let read = Extent { addr: from.call.from.offset(read * bytes), len: bytes };
        copy((from, read), (to, to.call.to.offset(written * bytes)), piece, Pass::Plain)
    };
    let from_root = |root| ranked().map(move |(j, to)| delivery(at(root), (j as u8, to), piece));
    let pairs = || ranked().flat_map(|from| ranked().map(move |to| (from, to)));
    match kind {
        Kind::Send(_) | Kind::Receive(_) => vec![block(parties[0], 0, parties[1], 0)],
        Kind::AllGather => pairs().map(|((i, from), (_, to))| block(from, 0, to, i)).collect(),
        Kind::AllToAll => pairs().map(|((i, from), (j, to))| block(from, j, to, i)).collect(),
        Kind::Gather(root) => ranked().map(|(i, from)| block(from, 0, at(root), i)).collect(),
        Kind::Scatter(root) => from_root(root).collect(),
        Kind::Broadcast(root) if bytes <= 2 * piece => from_root(root).collect(),
        Kind::Broadcast(root) => {
            let root = at(root);
            let others: Vec<_> = parties.iter().copied().filter(|it| it.gpu != root.gpu).collect();
            let scatter = shares(&others, bytes).map(|(_, to, start, len)| {
                let read = Extent { addr: root.call.from.offset(start), len };
                copy((root, read), (to, to.call.to.offset(start)), piece, Pass::Producing)
            });
            scatter.chain(spread(&others, bytes, piece)).chain([block(root, 0, root, 0)]).collect()
        }
        Kind::Reduce(how, root) => {
            vec![reduce(parties, how, root, (0, bytes), at(root).call.to, piece, None)]
        }
        Kind::ReduceScatter(how) => ranked()
            .map(|(j, it)| {
                reduce(parties, how, j as u8, (j * bytes, bytes), it.call.to, piece, None)
            })
            .collect(),
        Kind::AllReduce(how) if takes_one_round(parties, how, piece) => {
            let sent = Some(bytes * (parties.len() as u64 - 1));
            ranked()
                .map(|(j, it)| reduce(parties, how, j as u8, (0, bytes), it.call.to, piece, sent))
                .collect()
        }
        Kind::AllReduce(how) => {
            let own = shares(parties, bytes).map(|(rank, it, start, len)| {
                reduce(parties, how, rank, (start, len), it.call.to.offset(start), piece, None)
            });
            own.chain(spread(parties, bytes, piece)).collect()
        }
    }
}

/// The rank that has all the data of a call, if each other rank needs only that.
pub(super) fn root(kind: Kind) -> Option<u8> {
    if let Kind::Broadcast(root) | Kind::Scatter(root) = kind { Some(root) } else { None }
}

/// What one rank gets from such a root, with no help from the others.
pub(super) fn delivery(root: Party, (rank, to): (u8, Party), piece: u64) -> Flow {
    let Call { kind, bytes, from, .. } = root.call;
    let block = if let Kind::Scatter(_) = kind { rank.into() } else { 0 };
    let read = Extent { addr: from.offset(block * bytes), len: bytes };
    copy((root, read), (to, to.call.to), piece, Pass::Plain)
}

/// Whether each rank of an all-reduce should reduce everything itself. That saves a crossing of the lane,
/// and sends at most one piece more. The inputs must all fit in scratch memory, and no factors travel.
fn takes_one_round(parties: &[Party], reduction: Reduction, piece: u64) -> bool {
    let bytes = parties[0].call.bytes;
    let fits = |party: &Party| stride(party, parties.len(), piece).is_some_and(|it| bytes <= it);
    let is_small = bytes.saturating_mul(parties.len().saturating_sub(2) as u64) <= piece;
    is_small && parties.iter().all(fits) && reduction.operation != Operation::ScaledSum
}

/// The bytes of each other rank's input that a party's scratch memory holds, if there are other ranks.
fn stride(party: &Party, ranks: usize, piece: u64) -> Option<u64> {
    let room = (party.scratch.len - FACTORS_BYTES).checked_div(ranks as u64 - 1)?;
    let room = if room < piece { room } else { room / piece * piece };
    Some((room / COPY_ALIGNMENT * COPY_ALIGNMENT).max(COPY_ALIGNMENT))
}

/// What a copy has to do with a share that is passed on.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Plain,
    Producing,
    Forwarding,
}

/// Divides some bytes, and gives each party that has any with its index, start and length.
fn shares(parties: &[Party], bytes: u64) -> impl Iterator<Item = (u8, Party, u64, u64)> {
    let share = bytes.div_ceil(parties.len().max(1) as u64).next_multiple_of(COPY_ALIGNMENT);
    let all = (0..).zip(parties).zip(cut(bytes, share));
    all.map(|((index, &party), (start, len))| (index, party, start, len))
}

/// Each party passes its share of the result on to the rest.
fn spread(parties: &[Party], bytes: u64, piece: u64) -> impl Iterator<Item = Flow> {
    shares(parties, bytes).flat_map(move |(_, from, start, len)| {
        let read = Extent { addr: from.call.to.offset(start), len };
        let rest = parties.iter().filter(move |it| it.gpu != from.gpu);
        rest.map(move |&to| {
            copy((from, read), (to, to.call.to.offset(start)), piece, Pass::Forwarding)
        })
    })
}

fn copy(
    (source, from): (Party, Extent),
    (target, to): (Party, DeviceAddr),
    piece: u64,
    pass: Pass,
) -> Flow {
    let steps: Box<dyn Iterator<Item = Step> + Send> = if source.gpu == target.gpu {
        Box::new((from.addr != to).then(|| copy_within(from, to)).into_iter())
    } else {
        Box::new(cut(from.len, piece).flat_map(move |(at, len)| {
            let from = Region::linear(from.addr.offset(at), len);
            let needs = if pass == Pass::Forwarding { at + len } else { 0 };
            let moved = Step::Piece { source: source.group, from, to: to.offset(at), needs };
            once(moved).chain((pass == Pass::Producing).then_some(Step::Produced(at + len)))
        }))
    };
    Flow { target: target.group, origin: Some(source.gpu), sources: vec![source.group], steps }
}

/// One rank reduces the same range of every input, a scratch buffer's worth at a time. It writes nothing
/// until it has `sent` so many bytes.
fn reduce(
    parties: &[Party],
    reduction: Reduction,
    rank: u8,
    (start, bytes): (u64, u64),
    to: DeviceAddr,
    piece: u64,
    sent: Option<u64>,
) -> Flow {
    let target = parties[usize::from(rank)];
    let is_scaled = reduction.operation == Operation::ScaledSum;
    if parties.len() == 1 && !is_scaled {
        let whole = Extent { addr: target.call.from, len: bytes };
        return copy((target, whole), (target, to), piece, Pass::Plain);
    }
    let stride = stride(&target, parties.len(), piece).unwrap_or(bytes);
    let whole = Reduce {
        reduction,
        count: 0,
        ranks: parties.len() as u8,
        rank,
        own: target.call.from.offset(start),
        others: target.scratch.addr.offset(FACTORS_BYTES),
        stride,
        factors: target.scratch.addr,
        to,
    };
    let scaled = (0..).zip(parties).filter(|_| is_scaled);
    let factors: Vec<_> = scaled.flat_map(|(index, it)| fetch_factor(it, index, &target)).collect();
    let others = (0..).zip(parties).filter(|&(other, _)| other != rank);
    let others: Vec<_> = others.map(|(i, it)| (it.group, it.call.from, whole.input(i))).collect();
    let chunks = cut(bytes, stride).flat_map(move |(chunk, chunk_len)| {
        let others = others.clone();
        let inputs = cut(chunk_len, piece).flat_map(move |(at, len)| {
            others.clone().into_iter().map(move |(source, from, to)| {
                let from = Region::linear(from.offset(start + chunk + at), len);
                Step::Piece { source, from, to: to.offset(at), needs: 0 }
            })
        });
        let count = chunk_len / reduction.element.bytes();
        let part = Reduce { count, own: whole.own.offset(chunk), to: to.offset(chunk), ..whole };
        let reduced = [Step::Work(GpuOp::Reduce(part)), Step::Produced(chunk + chunk_len)];
        inputs.chain(sent.map(Step::Sent)).chain(reduced)
    });
    let sources = parties.iter().map(|party| party.group).collect();
    let steps = Box::new(factors.into_iter().chain(chunks));
    Flow { target: target.group, origin: None, sources, steps }
}

/// Puts a party's factor at an index of the target's table.
fn fetch_factor(party: &Party, index: u64, target: &Party) -> Vec<Step> {
    let to = target.scratch.addr.offset(index * Reduce::FACTOR_BYTES);
    let len = party.call.kind.reduction().map_or(0, |it| it.element.bytes());
    match party.call.factor {
        Factor::At(addr) if party.gpu == target.gpu => vec![copy_within(Extent { addr, len }, to)],
        Factor::At(addr) => {
            vec![Step::Piece { source: party.group, from: Region::linear(addr, len), to, needs: 0 }]
        }
        Factor::Value(bits) => {
            let fill = |(at, len)| {
                let pattern = ((bits >> (8 * at)) as u32).to_le_bytes();
                Step::Work(GpuOp::Fill { to: Region::linear(to.offset(at), len), pattern })
            };
            cut(len, 4).map(fill).collect()
        }
    }
}

fn copy_within(from: Extent, to: DeviceAddr) -> Step {
    let [from, to] = [from.addr, to].map(|addr| Region::linear(addr, from.len));
    Step::Work(GpuOp::Copy { from, to })
}

/// The starts and lengths of the parts of some bytes, each of at most a size.
fn cut(bytes: u64, most: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..bytes).step_by(most as usize).map(move |at| (at, most.min(bytes - at)))
}
