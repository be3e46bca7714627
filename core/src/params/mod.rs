//! What both ends agree on before a session, and the times and sizes that follow from it.
//!
//! [`SessionParams`] is all that is agreed, and all of it is public. Each GPU has several
//! [`Connection`]s, and each direction of one is a [`Flow`] of records.
//! [`SessionParams::flow`] works out a flow's sizes and its [`TickSchedule`] on the bus.
//! [`SessionParams::ceiling`] is the most that the wire may carry of them all.

mod connection;
mod flow;
mod mode;
mod session;
mod ticks;
mod timing;

pub use self::connection::{Connection, PeerChannel, PerConnection};
pub use self::flow::Flow;
pub use self::mode::{Mode, UnknownMode};
pub use self::session::{EPOCH_BYTES, GRACE, LONGEST_GRACE, ParamsError, SessionParams};
pub use self::ticks::TickSchedule;
pub(crate) use self::timing::PROGRESS_BYTES;
