//! The calls that bracket what a vendor's profiler is to record. None can attach to a remote GPU, so they
//! only leave a mark in the timeline of `evenbeat run --trace`.

use crate::runtime::Runtime;
use crate::status::Result;

pub fn start(rt: &Runtime) -> Result {
    rt.process.mark("profiler start");
    Ok(())
}

pub fn stop(rt: &Runtime) -> Result {
    rt.process.mark("profiler stop");
    Ok(())
}
