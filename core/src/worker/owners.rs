//! Decides when the GPU must be told whose kernels come next, so that their text can say so.
//!
//! A kernel on NVIDIA knows the number of its launch, but not its queue. It takes the owner from the latest
//! announcement before that number. So after another owner's, every queue needs a new one, and that has run
//! by the time its kernel does.

use super::queues::Submission;
use crate::console::{OWNERS, Owner};
use crate::device::{Builtin, DeviceAddr};

/// The steps that a queue may take in a row once it has brought a new owner. Processes that took single turns
/// would spend every other launch on an announcement.
const STEPS_IN_A_ROW: u32 = 8;

pub(super) struct Owners {
    console: DeviceAddr,
    latest: Owner,
    /// A bit for each driver queue in which that one has been announced, with no other's since.
    announced: u32,
    steps_left: u32,
}

impl Owners {
    pub(super) fn new(console: DeviceAddr) -> Self {
        Self { console, latest: Owner::NONE, announced: 0, steps_left: 0 }
    }

    /// The kernel that must be submitted ahead of this, in the same driver queue, if any.
    pub(super) fn announce(&mut self, submission: &Submission) -> Option<Builtin> {
        let Submission::Launch(queue, launch) = submission else { return None };
        let owner = Some(launch.owner).filter(|&owner| owner != Owner::NONE)?;
        if owner != self.latest {
            *self = Self { latest: owner, announced: 0, steps_left: STEPS_IN_A_ROW, ..*self };
        }
        let bit = 1 << queue.index();
        let is_new = self.announced & bit == 0;
        self.announced |= bit;
        let word = self.console.offset((OWNERS + queue.index() as u64) * 8);
        is_new.then_some(Builtin::Announce { word, owner })
    }

    /// Whether the queue that took the latest step may take one more at once. If so, that is counted.
    pub(super) fn keeps_turn(&mut self) -> bool {
        self.steps_left.checked_sub(1).map(|left| self.steps_left = left).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Launch, ModuleId, Queue};

    /// Only a kernel's own queue is sure to have run its announcements, and any other may have.
    #[test]
    fn whichever_announcement_is_the_latest_to_have_run_names_the_owner() {
        for mut choices in 0..9_u32.pow(5) {
            let mut owners = Owners::new(DeviceAddr(0));
            let mut announced = Vec::new();
            for _ in 0..5 {
                let queue = (choices % 3) as u8;
                let owner = Owner((choices / 3 % 3) as u16);
                choices /= 9;
                let launch = Launch::plain(ModuleId(0), 0, [1; 3], [1; 3], Default::default());
                let launch = Submission::Launch(Queue::Program(queue), Launch { owner, ..launch });
                if let Some(Builtin::Announce { word, owner }) = owners.announce(&launch) {
                    assert!(word.0 / 8 == OWNERS + u64::from(queue) && owner != Owner::NONE);
                    announced.push((queue, owner));
                }
                assert!(owners.announce(&launch).is_none());
                if owner != Owner::NONE {
                    let own = announced.iter().rposition(|it| it.0 == queue).unwrap();
                    assert!(announced[own..].iter().all(|it| it.1 == owner), "{announced:?}");
                }
            }
        }
    }
}
