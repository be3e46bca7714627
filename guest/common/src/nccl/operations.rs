//! The collectives, and operators of the program's own.

use evenbeat_core::collective::{Call, Factor, Kind};
use evenbeat_core::device::{DeviceAddr, Element, Operation, Reduction};
use evenbeat_guest::{CollectiveError, Error as Guest, GpuId, StreamId, lock};

use super::communicators::find;
use super::group;
use super::status::{Error, Result};
use crate::ffi::{Handle, In, Out, Ptr};
use crate::runtime::Runtime;
use crate::state::communicators::{OPERATORS, Operator};

/// `ncclRedOp_t` has these, and then the program's own.
const BUILT_IN: [Operation; 5] =
    [Operation::Sum, Operation::Product, Operation::Max, Operation::Min, Operation::Average];
const SCALAR_ON_DEVICE: u32 = 0;
const SCALAR_ON_HOST: u32 = 1;

/// Where a call is made.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub(super) comm: Handle,
    pub(super) stream: Handle,
}

/// A call's buffers, and the elements in each of their blocks.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) from: Ptr,
    pub(super) to: Ptr,
    pub(super) count: u64,
    pub(super) element: u32,
}

/// A buffer, and for each rank a count of elements and where they start.
type Blocks = (Ptr, In<u64>, In<u64>);

pub(super) fn transfer(rt: &'static Runtime, kind: Kind, what: Transfer, site: Site) -> Result {
    group::add_calls(rt, vec![prepare(rt, (kind, Factor::Value(0)), what, site)?])
}

pub(super) fn reduce(
    rt: &'static Runtime,
    (kind, operator): (&dyn Fn(Reduction) -> Kind, u32),
    what: Transfer,
    site: Site,
) -> Result {
    let (member, communicator) = find(rt, site.comm)?;
    let element = element_on(rt, communicator.gpu, what.element)?;
    let own = || {
        let own = *lock(&rt.communicators).operators.get(&operator)?;
        (own.member == member && own.element == element)
            .then_some((Operation::ScaledSum, own.factor))
    };
    let built_in = BUILT_IN.get(operator as usize).map(|&it| (it, Factor::Value(0)));
    let (operation, factor) = built_in.or_else(own).ok_or_else(no_operator)?;
    let kind = kind(Reduction { element, operation });
    group::add_calls(rt, vec![prepare(rt, (kind, factor), what, site)?])
}

/// RCCL's all-to-all of blocks that differ in size.
pub(super) fn all_to_all_v(
    rt: &'static Runtime,
    [sent, received]: [Blocks; 2],
    element: u32,
    site: Site,
) -> Result {
    let (member, communicator) = find(rt, site.comm)?;
    let ranks = rt.process.collectives().position(member)?.ranks;
    let size = element_on(rt, communicator.gpu, element)?.bytes();
    if sent.0 == received.0 && !sent.0.is_null() && ranks > 1 {
        return Err(Guest::from(CollectiveError::InPlace).into());
    }
    let mut calls = Vec::new();
    for (kind, (buffer, counts, starts)) in
        [(Kind::Send as fn(_) -> _, sent), (Kind::Receive, received)]
    {
        let blocks = counts.array(ranks.into())?.iter().zip(starts.array(ranks.into())?);
        for (other, (&count, start)) in (0..).zip(blocks) {
            let at = Ptr(buffer.0.saturating_add(start.saturating_mul(size) as usize));
            let what = Transfer { from: at, to: at, count, element };
            calls.push(prepare(rt, (kind(other), Factor::Value(0)), what, site)?);
        }
    }
    group::add_calls(rt, calls)
}

pub(super) fn create_operator(
    rt: &Runtime,
    operator: Out<u32>,
    (scalar, residence): (In<u8>, u32),
    element: u32,
    comm: Handle,
) -> Result {
    let (member, communicator) = find(rt, comm)?;
    let element = element_on(rt, communicator.gpu, element)?;
    let factor = match residence {
        SCALAR_ON_DEVICE => Factor::At(scalar.ptr().addr()?),
        SCALAR_ON_HOST => Factor::Value(element.read(scalar.array(element.bytes() as usize)?)),
        _ => return Err(Error::argument(format!("no scalar resides in {residence}"))),
    };
    operator.check()?;
    let operators = &mut lock(&rt.communicators).operators;
    let mut numbers = (BUILT_IN.len() as u32..).take(OPERATORS);
    let number = numbers.find(|number| !operators.contains_key(number));
    let number = number
        .ok_or_else(|| Error::argument(format!("a process may have {OPERATORS} operators")))?;
    operators.insert(number, Operator { member, element, factor });
    Ok(operator.set(number)?)
}

pub(super) fn destroy_operator(rt: &Runtime, operator: u32, comm: Handle) -> Result {
    let (member, _) = find(rt, comm)?;
    let operators = &mut lock(&rt.communicators).operators;
    operators.get(&operator).filter(|it| it.member == member).ok_or_else(no_operator)?;
    operators.remove(&operator);
    Ok(())
}

/// All of an `ncclCollConfig_t` only tunes NCCL's kernels, but for the event in its ninth word.
pub(super) fn check_config(config: In<u64>) -> Result {
    const WORDS: usize = 9;
    let is_long = config.get().is_ok_and(|&size| size >= 8 * WORDS as u64);
    if is_long && config.array(WORDS)?[WORDS - 1] != 0 {
        return Err(Error::unsupported("an event for the completion of a launch"));
    }
    Ok(())
}

/// A root, or the other rank of a send or a receive.
pub(super) fn rank(number: i32) -> Result<u8> {
    number.try_into().map_err(|_| Error::argument(format!("there is no rank {number}")))
}

fn prepare(
    rt: &'static Runtime,
    (kind, factor): (Kind, Factor),
    what: Transfer,
    site: Site,
) -> Result<(StreamId, Call)> {
    let (member, communicator) = find(rt, site.comm)?;
    let stream = rt.stream_on(communicator.gpu, site.stream)?;
    let bytes = what.count.saturating_mul(element_on(rt, communicator.gpu, what.element)?.bytes());
    let [from, to] = [what.from, what.to].map(|ptr| DeviceAddr(ptr.0 as u64));
    let call = Call { member, kind, bytes, from, to, factor };
    Ok((stream, rt.process.collectives().prepare(stream, call)?))
}

/// What an `ncclDataType_t` means on a GPU. Under RCCL, gfx942 has 8-bit floats of its own.
fn element_on(rt: &Runtime, gpu: GpuId, number: u32) -> Result<Element> {
    let has_own = rt.process.gpu(gpu).arch.starts_with("gfx942");
    match Element::ALL[..12].get(number as usize) {
        Some(Element::E4m3) if has_own => Ok(Element::E4m3Fnuz),
        Some(Element::E5m2) if has_own => Ok(Element::E5m2Fnuz),
        found => {
            found.copied().ok_or_else(|| Error::argument(format!("there is no type {number}")))
        }
    }
}

fn no_operator() -> Error {
    Error::argument("there is no such operator for this communicator and type")
}
