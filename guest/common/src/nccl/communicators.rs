//! Making, asking about and ending communicators.

use std::io;

use evenbeat_core::collective::{Meeting, MemberId, Position};
use evenbeat_core::limits::GPUS;
use evenbeat_guest::{CollectiveError, Error as Guest, GpuId, lock};

use super::group;
use super::status::{Code, Error, Result};
use crate::ffi::{Class, Handle, In, Out, Ptr};
use crate::ipc::SESSION;
use crate::runtime::Runtime;
use crate::state::communicators::Communicator;

const NO_COLOUR: i32 = -1;
const SHRINK_ABORT: i32 = 1;

/// `ncclUniqueId`.
#[repr(C)]
pub(super) struct UniqueId {
    name: [u8; 16],
    session: [u8; 8],
    unused: [u8; 104],
}

/// The start of `ncclConfig_t`. The rest only tunes NCCL's kernels and networks.
#[repr(C)]
pub(super) struct Config {
    size_magic_and_version: [u32; 4],
    blocking: i32,
}

pub(super) fn make_id(id: Out<UniqueId>) -> Result {
    Ok(id.set(UniqueId {
        name: random_name()?,
        session: SESSION.to_le_bytes(),
        unused: [0; 104],
    })?)
}

pub(super) fn init_rank(
    rt: &Runtime,
    comm: Out<Handle>,
    (rank, ranks): (i32, i32),
    id: In<UniqueId>,
    config: In<Config>,
) -> Result {
    let Position { rank, ranks } = position(rank, ranks)?;
    let &UniqueId { name, session, .. } = id.get()?;
    if session != SESSION.to_le_bytes() {
        let words = "the ID is not from this session, and all ranks must be in one: start them \
                     under one `evenbeat run`, and name each server to that";
        return Err(Error::new(Code::InvalidUsage, words));
    }
    let meeting = Meeting::Named { name, ranks, rank };
    let member = join(rt, &comm, (rt.current(), meeting, ranks), blocks(&config, true))?;
    finish_joining(rt, &comm, member)
}

/// Every rank has the same IDs, so the first will do.
pub(super) fn init_rank_scalable(
    rt: &Runtime,
    comm: Out<Handle>,
    position: (i32, i32),
    (count, ids): (i32, In<UniqueId>),
    config: In<Config>,
) -> Result {
    init_rank(rt, comm, position, if count > 0 { ids } else { In::NULL }, config)
}

pub(super) fn init_all(rt: &Runtime, comms: Out<Handle>, count: i32, devices: In<i32>) -> Result {
    let Position { ranks, .. } = position(0, count)?;
    let given = devices.array(ranks.into()).ok();
    let gpu = |rank: i32| rt.gpu(given.map_or(rank, |devices| devices[rank as usize]));
    let gpus = (0..count).map(gpu).collect::<crate::status::Result<Vec<_>>>()?;
    let name = comms.check().map_err(Error::from).and_then(|()| random_name())?;
    let mut members = Vec::new();
    let joined = (0..).zip(gpus).try_for_each(|(rank, gpu)| {
        let comm = Out::at(Ptr(comms.ptr().0 + usize::from(rank) * size_of::<Handle>()));
        members.push(join(rt, &comm, (gpu, Meeting::Named { name, ranks, rank }, ranks), true)?);
        Ok(())
    });
    let made = joined.and_then(|()| members.iter().try_for_each(|&it| await_joining(rt, it)));
    made.inspect_err(|_| members.iter().for_each(|&member| leave(rt, member)))
}

pub(super) fn split(
    rt: &Runtime,
    parent: Handle,
    (colour, key): (i32, i32),
    comm: Out<Handle>,
    config: In<Config>,
) -> Result {
    let (parent, settings) = find(rt, parent)?;
    let Position { ranks, .. } = rt.process.collectives().position(parent)?;
    comm.set(Handle::NULL)?;
    if colour == NO_COLOUR {
        return Ok(rt.process.collectives().pass_split(parent)?);
    }
    let meeting = Meeting::Split { parent, colour: Some(colour as u32), key };
    let member = join(rt, &comm, (settings.gpu, meeting, ranks), blocks(&config, settings.blocks))?;
    finish_joining(rt, &comm, member)
}

pub(super) fn shrink(
    rt: &Runtime,
    parent: Handle,
    (list, count): (In<i32>, i32),
    comm: Out<Handle>,
    config: In<Config>,
    flags: i32,
) -> Result {
    let (parent, settings) = find(rt, parent)?;
    let Position { rank, ranks } = rt.process.collectives().position(parent)?;
    let list = list.array(count.try_into().unwrap_or(0))?;
    if list.is_empty()
        || list.iter().any(|&it| it == rank.into() || !(0..ranks.into()).contains(&it))
    {
        return Err(Error::argument("the ranks to leave out must be others of the communicator"));
    }
    let meeting =
        Meeting::Shrink { parent, excluded: list.iter().fold(0, |all, it| all | 1 << it) };
    let member = join(rt, &comm, (settings.gpu, meeting, ranks), blocks(&config, settings.blocks))?;
    if flags & SHRINK_ABORT != 0 {
        // Its handle lasts until the program destroys that.
        rt.process.collectives().leave(parent)?;
    }
    finish_joining(rt, &comm, member)
}

pub(super) fn finalize(rt: &Runtime, comm: Handle) -> Result {
    if comm.is_null() {
        return Ok(());
    }
    match rt.process.collectives().finish(find(rt, comm)?.0) {
        // Another thread, or a shrink, has aborted it.
        Err(Guest::Collective(CollectiveError::NoCommunicator)) => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub(super) fn destroy(rt: &Runtime, comm: Handle) -> Result {
    finalize(rt, comm).and(abort(rt, comm))
}

pub(super) fn abort(rt: &Runtime, comm: Handle) -> Result {
    if comm.is_null() { Ok(()) } else { find(rt, comm).map(|(member, _)| leave(rt, member)) }
}

pub(super) fn get_async_error(rt: &Runtime, comm: Handle, code: Out<u32>) -> Result {
    Ok(code.set(match rt.process.collectives().is_ready(find(rt, comm)?.0) {
        Ok(true) => 0,
        Ok(false) => Code::InProgress as u32,
        Err(error) => Error::from(error).report("a communicator has failed") as u32,
    })?)
}

pub(super) fn count(rt: &Runtime, comm: Handle, count: Out<i32>) -> Result {
    Ok(count.set(rt.process.collectives().position(find(rt, comm)?.0)?.ranks.into())?)
}

pub(super) fn user_rank(rt: &Runtime, comm: Handle, rank: Out<i32>) -> Result {
    Ok(rank.set(rt.process.collectives().position(find(rt, comm)?.0)?.rank.into())?)
}

pub(super) fn device(rt: &Runtime, comm: Handle, device: Out<i32>) -> Result {
    Ok(device.set(rt.ordinal(find(rt, comm)?.1.gpu))?)
}

/// Fills in as much of an `ncclCommProperties_t` as its first word says there is. Each rank is a team of
/// its own, and every feature is absent.
pub(super) fn query(rt: &Runtime, comm: Handle, properties: Out<i32>) -> Result {
    const FIRST_FIELD: usize = 4;
    const MOST_WORDS: usize = 64;
    let (member, Communicator { gpu, .. }) = find(rt, comm)?;
    let Position { rank, ranks } = rt.process.collectives().position(member)?;
    let known = [rank.into(), ranks.into(), rt.ordinal(gpu), gpu.0.into(), 0, 0, ranks.into()];
    let words = (properties.get_at(0)? as usize / size_of::<i32>()).min(MOST_WORDS);
    let mut fields = (FIRST_FIELD..words).zip(known.into_iter().chain(std::iter::repeat(0)));
    Ok(fields.try_for_each(|(index, value)| properties.set_at(index, value))?)
}

pub(super) fn register(
    rt: &Runtime,
    comm: Handle,
    (buffer, _): (Ptr, u64),
    handle: Out<Ptr>,
) -> Result {
    Ok(find(rt, comm).map(|_| handle.set(buffer))??)
}

/// The rank that a handle names.
pub(super) fn find(rt: &Runtime, comm: Handle) -> Result<(MemberId, Communicator)> {
    let member = comm.number(Class::Communicator).map(MemberId);
    let found = member.and_then(|it| Some((it, *lock(&rt.communicators).all.get(&it)?)));
    Ok(found.ok_or(Guest::from(CollectiveError::NoCommunicator))?)
}

/// Waits for a new communicator's other ranks, unless the program has asked not to.
pub(super) fn await_joining(rt: &Runtime, member: MemberId) -> Result {
    let collectives = rt.process.collectives();
    let blocks = lock(&rt.communicators).all.get(&member).is_none_or(|it| it.blocks);
    if !blocks && !collectives.is_ready(member)? {
        return Err(Error::IN_PROGRESS);
    }
    Ok(collectives.position(member).map(drop)?)
}

fn join(
    rt: &Runtime,
    comm: &Out<Handle>,
    (gpu, meeting, ranks): (GpuId, Meeting, u8),
    blocks: bool,
) -> Result<MemberId> {
    comm.check().and(rt.check())?;
    let member = rt.process.collectives().join(gpu, meeting, ranks)?;
    lock(&rt.communicators).all.insert(member, Communicator { gpu, blocks });
    comm.set(Handle::new(Class::Communicator, member.0))?;
    Ok(member)
}

fn finish_joining(rt: &Runtime, comm: &Out<Handle>, member: MemberId) -> Result {
    let outcome = if group::add_joining(member) { Ok(()) } else { await_joining(rt, member) };
    if outcome.as_ref().is_err_and(|error| error.code != Code::InProgress) {
        leave(rt, member);
        comm.set(Handle::NULL)?;
    }
    outcome
}

/// This works in a process that has failed too, which has left already.
fn leave(rt: &Runtime, member: MemberId) {
    lock(&rt.communicators).remove(member);
    let _ = rt.process.collectives().leave(member);
}

fn position(rank: i32, ranks: i32) -> Result<Position> {
    if !(1..=GPUS.into()).contains(&ranks) || !(0..ranks).contains(&rank) {
        let words = format!("there is no rank {rank} of {ranks}: there may be from 1 to {GPUS}");
        return Err(Error::argument(words));
    }
    Ok(Position { rank: rank as u8, ranks: ranks as u8 })
}

fn blocks(config: &In<Config>, otherwise: bool) -> bool {
    let asked = std::env::var("NCCL_COMM_BLOCKING").ok().and_then(|it| it.parse().ok());
    let asked = asked.or(config.get().ok().map(|config| config.blocking));
    asked.filter(|it| [0, 1].contains(it)).map_or(otherwise, |it| it == 1)
}

fn random_name() -> Result<[u8; 16]> {
    let mut name = [0; 16];
    // SAFETY: the array has room for that many bytes.
    match unsafe { libc::getrandom(name.as_mut_ptr().cast(), name.len(), 0) } {
        16 => Ok(name),
        _ => Err(Error::new(Code::System, io::Error::last_os_error())),
    }
}
