//! Runs the program's host functions, each on a thread of its own.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::program::{Point, Request};

use super::requests::Channel;
use crate::os::thread::spawn;

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a host function, and so must not wait for that stream.
pub fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

/// Starts the host function at a point, unless that is a hold. Each call has a thread, so one that blocks holds up only
/// its own stream. A stream has at most one running.
pub(super) fn start_call(channel: &Arc<Channel>, point: Point) -> Result<(), Failure> {
    if channel.update(|state| state.holds.get_mut(&point).map(|it| *it = true)).is_some() {
        return Ok(());
    }
    let function = channel.update(|state| state.calls.get_mut(&point)?.take());
    let function = function.ok_or_else(|| Failure::from(Violation::UnexpectedCall))?;
    let channel = channel.clone();
    let run = move || {
        IN_HOST_FUNCTION.set(true);
        // The panic has been printed, and must not leave the stream held for good.
        let _ = catch_unwind(AssertUnwindSafe(|| function(Ok(()))));
        if channel.check_not_forked().is_ok() {
            channel.update(|state| state.calls.remove(&point));
            channel.send(&Request::Returned(point.stream));
        }
    };
    spawn(c"evenbeat-call", run)
        .map(drop)
        .map_err(|error| Failure::Launch(format!("no thread for a host function: {error}")))
}

/// Gives a failure to the host functions that have yet to start, in each stream's order. The
/// channel closes when all have returned.
pub(super) fn abandon_calls(channel: &Arc<Channel>, failure: &Failure) -> mpsc::Receiver<()> {
    let (unfinished, finished) = mpsc::channel();
    let calls: BTreeMap<_, _> = channel.update(|state| {
        let waiting = state.calls.extract_if(|_, function| function.is_some());
        waiting.filter_map(|(point, function)| Some((point, function?))).collect()
    });
    if !calls.is_empty() {
        let channel = channel.clone();
        let failure = failure.clone();
        let _ = spawn(c"evenbeat-call", move || {
            IN_HOST_FUNCTION.set(true);
            for (point, function) in calls {
                channel.wait_for_call(point.stream);
                function(Err(failure.clone().into()));
            }
            drop(unfinished);
        });
    }
    finished
}
