//! Decides what becomes of a *link*: all the paths between a client and one server.
//!
//! A path that closes or falls silent *cuts* the link, which may then resume on new connections. A
//! peer that breaks the protocol, or a packet that is altered on TCP, *breaks* it, and that is final.
//!
//! ```text
//!              closed, or silent                  the grace period runs out
//!   carrying ---------------------> cut (Outage) ---------------------------> broken
//!     |  |   <---------------------                                             ^
//!     |  |      new connections                                                 |
//!     |  +---------------- a forged packet on TCP, or a violation --------------+
//!     +--> ended: every path has carried its last packet
//! ```
//!
//! | part | one for each | decides |
//! | --- | --- | --- |
//! | [`LinkState`] | end of a link | whether the link is cut, broken or over, and when its grace period ends |
//! | [`Redial`] | outage, on the client | when to try to resume, for how long, and when to give up |
//! | [`ResumeWait`] | outage, on the server | how long to wait for the client |
//!
//! None of them waits or reads a clock. Each is handed events and the time, and says what to do, so
//! the runtime's threads and the simulation under virtual time run the very same rules. None is told
//! anything that depends on the program, but for the time at which it ended.

mod error;
mod outage;
mod several;
mod state;

pub use self::error::{CutReason, LinkError, PathFault};
pub use self::outage::{
    AttemptFailure, AttemptStage, Recovery, Redial, RedialStep, ResumeWait, STEP_TIME,
};
pub use self::several::{FirstBreak, program_ended};
pub use self::state::{LinkState, Outage, Reaction};
