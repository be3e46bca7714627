//! What evenbeat does and when, as state machines with no sockets, threads or clocks.
//!
//! Each is handed its input and the time, and is polled for what to do and when to be called again.
//! `evenbeat-runtime` polls them from real threads, and `evenbeat-sim-session` under virtual time, so
//! the tests of the leak promises run the code that ships. `docs/architecture.md` defines the terms,
//! and follows a launch and a copy through these modules.
//!
//! ```text
//!           Request            Instruction                 Instruction           calls on
//! process ----------> Client -------------> Sender ==> Receiver -----> Worker ----------> Device
//!         <----------        <------------- Receiver <== Sender <-----
//!           Notice               Report           packets        Report
//! ```
//!
//! # The two ends
//!
//! | module | job |
//! | --- | --- |
//! | [`client`] | Takes the requests of the program's processes, and has content ready for each record. |
//! | [`worker`] | Runs commands on one GPU, with a pattern of driver calls that only the schedule decides. |
//! | [`store`] | What a server holds for a client, so that it crosses the wire only once. |
//! | [`loading`] | When code may load, and in what sizes, so that the bus cannot tell which of it is used. |
//! | [`console`] | How a kernel's `printf` and `assert` text leaves the GPU. |
//! | [`monitor`] | When a GPU's sensors are read, and what tools are shown of them. |
//! | [`device`] | The [`Device`](device::Device) trait, which is all that the worker asks of a GPU. |
//! | [`program`], `message` | What a process and the client say to each other, and the client and a worker. |
//! | [`collective`] | Communicators, and the calls that their ranks make. |
//!
//! # The wire between them
//!
//! | module | decides |
//! | --- | --- |
//! | [`schedule`], [`params`] | the public sizes and rates, and from those the ticks of each lane |
//! | [`wire`] | when each packet is sent, what it holds, and what is sent again |
//! | [`rate`] | how the rate follows the network, and what `--leak-bits` may change |
//! | [`keys`], [`record`] | the keys, and the records in which commands and data travel |
//! | [`link`] | when a link counts as cut or broken, and how long it has to resume |
//! | [`length`], [`ending`] | when the session ends, and how both ends agree on its last packet |
//! | [`restart`] | how workers are replaced with no change on the wire |
//!
//! # The rest
//!
//! [`order`] and [`graph`] run in the program's own process: they turn the vendors' rules for streams,
//! events and graphs into plain requests. [`cached_graph`] is the form in which a worker keeps a
//! graph. [`limits`] has the ceiling of every queue and input, [`failure`] the errors, and
//! [`self_test`] the check of our kernels that a worker runs before a session.
//!
//! # The rule
//!
//! Only the schedule sends. A request is queued, and waits for a packet or a submission that would
//! have been made anyway. So nothing that decides a time or a size may be told what the program has
//! asked for.
//!
//! Start with [`client::Client::request`], [`wire::Sender::poll`] and [`worker::Worker::poll`].

#![forbid(unsafe_code)]

pub mod arena;
pub mod bulk;
pub mod cached_graph;
pub mod client;
pub mod codec;
pub mod collective;
pub mod console;
mod credit;
pub mod device;
pub mod ending;
pub mod failure;
mod gpu_op;
pub mod graph;
pub mod keys;
pub mod length;
pub mod limits;
pub mod link;
pub mod loading;
mod message;
pub mod monitor;
pub mod order;
pub mod params;
pub mod program;
pub mod rate;
pub mod record;
pub mod restart;
pub mod schedule;
pub mod self_test;
pub mod share;
pub mod store;
pub mod wire;
pub mod worker;
