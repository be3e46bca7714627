//! Ends the process if the driver stops taking the pipeline's work.
//!
//! NVIDIA's driver can be long in reporting a fault that follows a preemption. The GPU then stands still,
//! its queues fill, and the next submission does not return. With reserved units nothing else holds one up.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use evenbeat_core::failure::STALLED_STATUS;
use evenbeat_core::limits::DRIVER_STALL;

/// Looks are counted, so that time in which the whole process is stopped does not count.
const LOOKS: u32 = 30;

/// Its number is odd during a call.
#[derive(Default)]
pub(crate) struct Watchdog(Arc<AtomicU64>);

impl Watchdog {
    pub(crate) fn start(&self) -> std::io::Result<()> {
        // SAFETY: it only ends the process. The driver's handlers at exit would wait for the GPU.
        self.watch(DRIVER_STALL, || unsafe { libc::_exit(STALLED_STATUS) })
    }

    pub(crate) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = self.0.load(Relaxed);
        self.0.store(before + 1, Relaxed);
        let result = call();
        self.0.store(before + 2, Relaxed);
        result
    }

    fn watch(
        &self,
        patience: Duration,
        act: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<()> {
        let number = Arc::downgrade(&self.0);
        let watch = move || {
            let (mut latest, mut looks) = (0, 0);
            while let Some(now) = number.upgrade().map(|number| number.load(Relaxed)) {
                looks = if now % 2 == 1 && now == latest { looks + 1 } else { 0 };
                if looks == LOOKS {
                    return act();
                }
                latest = now;
                thread::sleep(patience / LOOKS);
            }
        };
        thread::Builder::new().name("watchdog".into()).spawn(watch).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn it_acts_on_a_call_that_never_returns_and_not_on_an_idle_driver() {
        let watchdog = Watchdog::default();
        let (act, acted) = channel();
        let patience = Duration::from_millis(3);
        watchdog.watch(patience, move || act.send(()).unwrap()).unwrap();
        assert!(acted.recv_timeout(30 * patience).is_err());
        watchdog.during(|| acted.recv().unwrap());
    }
}
