//! Exchanges changes in the background while kernels run, so that either side may poll for the
//! other's writes.
//!
//! A thread pushes and pulls for as long as the GPU may have changes. It rests three times as long
//! as it works, and holds up no launch while the GPU has nothing new.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::state::{Coherence, SyncState};
use crate::error::Error;
use crate::host::Look;
use crate::os::{lock, thread};

/// A program that synchronises more often than this is left alone.
const QUIET: Duration = Duration::from_millis(50);
const REST_FACTOR: u32 = 3;
const LEAST_REST: Duration = Duration::from_millis(5);
/// A step that something else held up must not stop the exchange for long.
const LONGEST_REST: Duration = Duration::from_secs(2);

impl Coherence {
    /// Starts the thread if it is needed. If none can be had, the next launch tries again.
    pub(super) fn start_exchange(self: &Arc<Self>, sync: &mut SyncState) {
        if !sync.exchanging && sync.may_have_changes() {
            let this = self.clone();
            sync.exchanging = thread::spawn(c"evenbeat-share", move || this.exchange()).is_ok();
        }
    }

    fn exchange(&self) {
        let mut rest = QUIET;
        loop {
            let mut sync = lock(&self.sync);
            sync.exchanging = sync.may_have_changes() && self.channel.state().is_ok();
            if !sync.exchanging {
                return;
            }
            let pulls = sync.pulls;
            drop(sync);
            sleep(rest);
            let start = Instant::now();
            // A step that fails is tried again, or has failed the process.
            rest = match self.exchange_once(pulls) {
                Ok(true) => (start.elapsed() * REST_FACTOR).clamp(LEAST_REST, LONGEST_REST),
                Ok(false) | Err(_) => QUIET,
            };
        }
    }

    /// One push and one pull. Says whether it looked at the GPU's memory. It need not if some wait
    /// has pulled since the count was `pulls`, or if nobody could see the result.
    fn exchange_once(&self, pulls: u64) -> Result<bool, Error> {
        let mut sync = lock(&self.sync);
        if !sync.may_have_changes() {
            return Ok(false);
        }
        // The host may have written after a wait's push, and be polling for the answer.
        self.push(&mut sync, Look::Quick)?;
        if sync.pulls != pulls {
            return Ok(false);
        }
        // Another process may poll memory that is not private.
        let is_private = sync.mirrors.iter().all(|mirror| mirror.pages.is_some());
        if is_private && !self.host.may_be_polled() {
            return Ok(false);
        }
        if let Some(probe) = self.probe_now(&mut sync)? {
            drop(sync);
            self.channel.settle(&[probe.point()])?;
            sync = lock(&self.sync);
            if self.take_probe(&mut sync, &probe)? || !sync.may_have_changes() {
                return Ok(true);
            }
        }
        self.pull_once(&mut sync).map(|_| true)
    }
}
