//! The UDP sockets of sessions.
//!
//! Each end of a session has a [`Datagrams`] socket that is connected to the other, so the kernel gives it
//! that session's datagrams and no others. All else that comes to the server's port goes to its [`Port`],
//! which has new addresses prove themselves.

mod port;
mod socket;

pub(crate) use self::port::Port;
pub(crate) use self::socket::Datagrams;
