//! Seals and opens records. This is where every record gets its keys and its nonces.
//!
//! Nothing here knows when a record leaves, or what becomes of one that is lost: that is
//! [`flow`](crate::flow)'s job. A [`Sealer`] and an [`Opener`] only have to see the same records in
//! the same order.
//!
//! A record's header and its body are sealed apart, since in `encrypted` mode the server opens the
//! one and leaves the other for the GPU. Each flow has three [chains of keys](crate::keys::Chain), and a nonce is
//! always a counter that rises by one for each use ([`keys::nonce`](crate::keys::nonce)).
//!
//! | chain | seals | its counter | which starts again, with new keys |
//! | --- | --- | --- | --- |
//! | header | every header | the record's index on its connection | when the link resumes |
//! | host | a body that goes from CPU to CPU | the same | when the link resumes |
//! | GPU | a body that the GPU opens or has sealed | sent in the header | when the workers restart |
//!
//! [`Sealer::seal`] uses these counters, except that a body which the GPU seals gets its counter in
//! `worker/download.rs`. `docs/protocol.md` also lists the two seals that carry no data.

mod framing;
mod key_sets;
mod opener;
mod sealer;

pub(crate) use self::framing::Framing;
pub use self::opener::Opener;
pub use self::sealer::Sealer;
