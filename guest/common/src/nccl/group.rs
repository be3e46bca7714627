//! Groups: the calls between `ncclGroupStart` and `ncclGroupEnd` take effect together, at the end.

use std::cell::RefCell;

use evenbeat_core::collective::{Call, MemberId};
use evenbeat_core::limits::{GPUS, GROUP_CALLS};
use evenbeat_guest::{CollectiveError, Error as Guest, StreamId};

use super::communicators::await_joining;
use super::status::{Code, Error, Result};
use crate::runtime::Runtime;

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

#[derive(Default)]
struct Group {
    depth: u64,
    calls: Vec<(StreamId, Call)>,
    joining: Vec<MemberId>,
    /// The first of its calls' errors. With one, none of them is made.
    error: Option<Error>,
}

pub(super) fn start() -> Result {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    Ok(())
}

pub(super) fn end(rt: impl Fn() -> Result<&'static Runtime>) -> Result {
    let ended = GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.checked_sub(1)?;
        Some(if group.depth == 0 { std::mem::take(group) } else { Group::default() })
    });
    let Group { calls, joining, error, .. } =
        ended.ok_or_else(|| Error::new(Code::InvalidUsage, "no group has been started"))?;
    error.map_or(Ok(()), Err)?;
    if calls.is_empty() && joining.is_empty() {
        return Ok(());
    }
    rt()?.process.collectives().enqueue(calls)?;
    let outcomes: Vec<_> = joining.into_iter().map(|it| await_joining(rt()?, it)).collect();
    let errors = outcomes.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| error.code == Code::InProgress).map_or(Ok(()), Err)
}

/// Makes some calls together: now, or with this thread's group.
pub(super) fn add_calls(rt: &Runtime, calls: Vec<(StreamId, Call)>) -> Result {
    if !is_open() {
        return Ok(rt.process.collectives().enqueue(calls)?);
    }
    GROUP.with_borrow_mut(|group| {
        if group.calls.len() >= GROUP_CALLS * usize::from(GPUS) {
            return Err(Guest::from(CollectiveError::TooManyCalls).into());
        }
        group.calls.extend(calls);
        Ok(())
    })
}

/// Leaves the wait for a new communicator's ranks to this thread's group. Says whether it has one.
pub(super) fn add_joining(member: MemberId) -> bool {
    is_open().then(|| GROUP.with_borrow_mut(|group| group.joining.push(member))).is_some()
}

/// Has this thread's group, if it has one, end with an error.
pub(super) fn spoil(error: &Error) {
    if is_open() && error.code != Code::InProgress {
        GROUP.with_borrow_mut(|group| _ = group.error.get_or_insert_with(|| error.clone()));
    }
}

/// A thread that is ending has none.
fn is_open() -> bool {
    GROUP.try_with(|group| group.borrow().depth > 0) == Ok(true)
}
