//! The worker: the server's side of a session, which owns one GPU and never sees a socket.
//!
//! Its calls on [`Device`](crate::device::Device) are all that an observer of the bus can see. On a
//! padded bus the kind and the time of every call follow from the schedule. The program's commands
//! decide only what each call holds, and *cover* (a call that does nothing useful) fills the rest.
//! The other modes have a worker of their own, in `direct`, which shares the `intake` of instructions.
//!
//! A host, which is a thread in `runtime` or a node of a simulated session, gives a [`Worker`] the
//! time, a device and its [`Rings`] of records. It calls [`Worker::poll`], waits as
//! [`Worker::pause`] says, and repeats. The host makes no decision about time of its own.
//!
//! # When things happen
//!
//! | file | decides |
//! | --- | --- |
//! | `event_loop` | when the worker runs and sleeps. Start reading here. |
//! | `policy` | what the session's parameters decide |
//! | `timetable` | when each task is due, and which goes first |
//! | `time_slots` | when each driver call within a task starts |
//! | `blocking` | how much longer both are, on a driver whose copies block |
//!
//! # What happens
//!
//! `executor` runs each task, with these parts:
//!
//! | file | job |
//! | --- | --- |
//! | `intake`, `commands` | read the client's instructions, and write reports |
//! | `queues`, `cached_graphs` | hold commands until they can run without waiting on the GPU |
//! | `batch` | submits a fixed number of them each tick |
//! | `status` | reads the *status block*, from which the worker learns what the GPU has finished |
//! | `console`, `owners` | pass kernels' text on, ahead of the news of their end, and have it say whose it is |
//! | `data_channel` | joins an `upload` and a `download` pipeline to one connection |
//! | `bounce` | the buffers in which those pipelines take records across the bus |
//! | `filler` | the bytes that cross the bus in place of a record up |
//! | `ring_io` | copies records between those buffers and the rings, on threads if they are large |
//! | `staging` | the *slots* of GPU memory where data waits in plaintext |
//! | `code` | writes code to the server's workspace as it arrives |
//! | `modules`, `drain` | load code, after emptying the GPU |
//! | `round`, `load_times` | preload the code of the program's files, and keep loads to their public times |
//! | `pages` | moves pages of the arena to the addresses of host memory |
//! | `peer_progress` | tells the server's other workers how far each queue has come |
//! | `layout` | where all of it lies in GPU memory |

mod batch;
mod blocking;
mod bounce;
mod cached_graphs;
mod code;
mod commands;
mod console;
mod data_channel;
mod direct;
mod download;
mod drain;
mod error;
mod event_loop;
mod executor;
mod filler;
mod intake;
mod layout;
mod load_times;
mod modules;
mod owners;
mod pages;
mod peer_progress;
mod policy;
mod queues;
mod ring_io;
mod rings;
mod round;
mod staging;
mod status;
mod time_slots;
mod timetable;
mod upload;

pub use self::blocking::CallTimes;
pub use self::event_loop::{Pause, Worker};
pub use self::layout::setup;
pub use self::policy::has_copy_thread;
pub use self::ring_io::COPY_BUFFERS;
pub use self::rings::{CopyJob, Rings, ring_records};
