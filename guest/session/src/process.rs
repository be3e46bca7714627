//! Attaching to a session, and putting together the parts that use it.

use std::io;
use std::sync::{Arc, MutexGuard};

use evenbeat_core::device::{DeviceInfo, GpuId};
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::graph::Graphs;
use evenbeat_core::monitor::GpuStatus;
use evenbeat_core::order::Order;
use evenbeat_core::program::{Notice, ProcessId, Request, Session, VERSION};
use evenbeat_ipc::{Attachment, Consumer, Pools, SESSION_VARIABLE};

use crate::capture::{Captures, GraphStore};
use crate::channel::{Channel, CopyThreads, PooledCopier, service};
use crate::coherence::CoherenceSet;
use crate::collectives::Collectives;
use crate::copy::Copies;
use crate::error::{AttachError, Error};
use crate::gpus::Gpus;
use crate::graph::{Branches, GraphMemory, Instances, Replays};
use crate::host::{HostState, explain_fault};
use crate::launches::Launches;
use crate::memory::{AddressMap, HostMemory, Memory, Pages, PointerSharing};
use crate::modules::Modules;
use crate::order::{Events, Streams, Waiter};
use crate::os::address_space::Reservation;
use crate::os::fork::ForkSafeSocket;
use crate::os::thread::Thread;
use crate::os::{fork, lock};
use crate::work::Work;

/// One process's attachment to a session. Any number of threads may use it at once.
///
/// The work is done by its parts, such as [`streams`](Self::streams) and [`copies`](Self::copies).
///
/// Dropping it abandons unfinished work, and the client frees its GPU memory. In a forked child,
/// every call that needs the session fails with [`Error::Forked`]; the child may attach anew.
pub struct Process {
    id: ProcessId,
    channel: Arc<Channel>,
    service: Option<Thread>,
    gpus: Arc<Gpus>,
    coherence: Arc<CoherenceSet>,
    graphs: Arc<GraphStore>,
    streams: Arc<Streams>,
    events: Arc<Events>,
    addresses: Arc<AddressMap>,
    memory: Arc<Memory>,
    host_memory: Arc<HostMemory>,
    pages: Pages,
    copies: Arc<Copies>,
    collectives: Arc<Collectives>,
    modules: Arc<Modules>,
    launches: Arc<Launches>,
    captures: Arc<Captures>,
    graph_memory: Arc<GraphMemory>,
    instances: Arc<Instances>,
    replays: Arc<Replays>,
}

impl Process {
    /// Attaches to the session that `evenbeat run` started this program in, and
    /// [reserves](Self::reserve_addresses) its addresses.
    pub fn from_environment() -> Result<Self, Error> {
        Self::attach_from_environment()?.reserve_addresses()
    }

    /// The same, and reserves nothing.
    pub fn attach_from_environment() -> Result<Self, Error> {
        let name = std::env::var(SESSION_VARIABLE).map_err(|_| Error::NoSession)?;
        let attachment =
            Attachment::connect(&name).map_err(|error| AttachError::Connect((&error).into()))?;
        let process = Self::attach(attachment)?;
        process.channel.send(&Request::Identify(std::process::id()));
        let ancestors = fork::join_lineage(process.id);
        if !ancestors.is_empty() {
            process.channel.send(&Request::Forked(ancestors));
        }
        Ok(process)
    }

    /// Attaches through rings that a client has offered.
    pub fn attach(attachment: Attachment) -> Result<Self, Error> {
        let Attachment { producer, consumer, socket, pools } = attachment;
        let socket = ForkSafeSocket::new(socket)?;
        let channel = Arc::new(Channel::new(producer, consumer.closer(), socket));
        Self::start(&channel, consumer, pools).inspect_err(|_| channel.close())
    }

    /// Keeps host memory away from the arenas' addresses, for the life of the process. Managed
    /// memory and [`Copies::copy`] need this. Only one session's addresses can be reserved.
    pub fn reserve_addresses(self) -> Result<Self, Error> {
        let reservation = Reservation::of(self.gpus().iter().map(|gpu| gpu.arena).collect())?;
        self.addresses.reservation.get_or_init(|| reservation);
        Ok(self)
    }

    /// The session's GPUs.
    pub fn gpus(&self) -> &[DeviceInfo] {
        self.gpus.all()
    }

    /// One of them. Every call in this crate that takes a GPU needs it to be one of them.
    pub fn gpu(&self, gpu: GpuId) -> &DeviceInfo {
        self.gpus.get(gpu)
    }

    /// Fails if the session has.
    pub fn check(&self) -> Result<(), Error> {
        self.channel.check()
    }

    /// How a GPU is doing, once the client has seen all that this process has asked so far.
    pub fn status(&self, gpu: GpuId) -> Result<GpuStatus, Error> {
        match self.channel.ask(|question| Request::Status(question, gpu))? {
            Notice::Status(_, status) => Ok(status),
            _ => Err(self.fail(Violation::MalformedMessage.into())),
        }
    }

    /// Marks this moment in the timeline, if the process is traced.
    pub fn mark(&self, name: &str) {
        if self.check().is_ok() {
            self.channel.trace.mark(name);
        }
    }

    /// Fails this process for good, and returns the error that every later call gives. The user is
    /// told the cause, and it counts for the exit status of `evenbeat run`.
    pub fn fail(&self, cause: Failure) -> Error {
        self.channel.fail(cause)
    }

    /// Has an error count for the exit status of `evenbeat run`. The process goes on.
    pub fn count_error(&self, error: Failure) {
        if self.check().is_ok() {
            self.channel.send(&Request::Erred(error));
        }
    }

    /// The process's graphs. Dropping work can run the program's code, so drop this guard before
    /// any work that a call on it returns.
    pub fn graphs(&self) -> MutexGuard<'_, Graphs<Work>> {
        self.graphs.lock()
    }

    /// Streams, host functions, and waits for them.
    pub fn streams(&self) -> &Streams {
        &self.streams
    }

    /// Events.
    pub fn events(&self) -> &Events {
        &self.events
    }

    /// What each address is.
    pub fn addresses(&self) -> &AddressMap {
        &self.addresses
    }

    /// Allocating GPU memory, and freeing any.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Pinned, managed and registered memory.
    pub fn host_memory(&self) -> &HostMemory {
        &self.host_memory
    }

    /// Reserving addresses, and putting GPU memory behind them.
    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// Copies and fills.
    pub fn copies(&self) -> &Copies {
        &self.copies
    }

    /// Communicators and their calls.
    pub fn collectives(&self) -> &Collectives {
        &self.collectives
    }

    /// Loading code.
    pub fn modules(&self) -> &Modules {
        &self.modules
    }

    /// Launching kernels.
    pub fn launches(&self) -> &Launches {
        &self.launches
    }

    /// Capturing graphs from streams.
    pub fn captures(&self) -> &Captures {
        &self.captures
    }

    /// The memory that graphs' nodes allocate.
    pub fn graph_memory(&self) -> &GraphMemory {
        &self.graph_memory
    }

    /// Making and changing instances of graphs.
    pub fn instances(&self) -> &Instances {
        &self.instances
    }

    /// Launching those instances.
    pub fn replays(&self) -> &Replays {
        &self.replays
    }

    /// Waits for the client's greeting, and starts the threads that serve it.
    fn start(
        channel: &Arc<Channel>,
        mut notices: Consumer,
        pools: Option<Pools>,
    ) -> Result<Self, Error> {
        let no_thread = |error: io::Error| AttachError::Thread((&error).into());
        service::watch(channel.clone()).map_err(no_thread)?;
        let session = match service::next(&mut notices)? {
            Notice::Attached(VERSION, session) => session,
            Notice::Failed(failure) => return Err(failure.into()),
            _ => return Err(AttachError::Version.into()),
        };
        let count = session.gpus.len();
        channel.state()?.order = Order::new(count);
        channel.spin_budget.get_or_init(|| session.spin_budget);
        let mut process = Self::assemble(channel.clone(), session);
        let addresses = process.addresses.clone();
        let explain = move |failure: &_| {
            explain_fault(failure, &lock(&addresses.table), &lock(&addresses.host.blocks), count)
        };
        let pooled = PooledCopier::new(pools, CopyThreads::default());
        let service = service::serve(channel.clone(), notices, pooled, explain);
        process.service = Some(service.map_err(no_thread)?);
        Ok(process)
    }

    /// Makes the parts. Each is given the ones that it uses, which all come before it.
    fn assemble(channel: Arc<Channel>, session: Session) -> Self {
        let gpus = Arc::new(Gpus(session.gpus));
        let host = Arc::new(HostState::new(gpus.all().len()));
        let coherence = Arc::new(CoherenceSet::new(&channel, &host, &gpus));
        let graphs = Arc::new(GraphStore::default());
        let captures = Arc::new(Captures {
            channel: channel.clone(),
            graphs: graphs.clone(),
            table: Default::default(),
            under_way: Default::default(),
            has_dependants: Default::default(),
        });
        let waiter = Arc::new(Waiter { channel: channel.clone(), coherence: coherence.clone() });
        let streams = Arc::new(Streams {
            channel: channel.clone(),
            coherence: coherence.clone(),
            waiter: waiter.clone(),
            captures: captures.clone(),
        });
        let events = Arc::new(Events {
            channel: channel.clone(),
            gpus: gpus.clone(),
            coherence: coherence.clone(),
            waiter: waiter.clone(),
            streams: streams.clone(),
            captures: captures.clone(),
            probes: Default::default(),
            shared: Default::default(),
        });
        let addresses = Arc::new(AddressMap {
            channel: channel.clone(),
            host: host.clone(),
            table: Default::default(),
            reservation: Default::default(),
        });
        let host_memory = Arc::new(HostMemory {
            channel: channel.clone(),
            gpus: gpus.clone(),
            coherence: coherence.clone(),
            streams: streams.clone(),
            addresses: addresses.clone(),
            host: host.clone(),
        });
        let memory = Arc::new(Memory {
            channel: channel.clone(),
            streams: streams.clone(),
            events: events.clone(),
            addresses: addresses.clone(),
            host_memory: host_memory.clone(),
        });
        let pages = Pages {
            channel: channel.clone(),
            addresses: addresses.clone(),
            coherence: coherence.clone(),
            returning: Default::default(),
        };
        let pointers = Arc::new(PointerSharing {
            channel: channel.clone(),
            coherence: coherence.clone(),
            host: host.clone(),
        });
        let copies = Arc::new(Copies {
            channel: channel.clone(),
            coherence: coherence.clone(),
            waiter: waiter.clone(),
            streams: streams.clone(),
            addresses: addresses.clone(),
            pointers: pointers.clone(),
            captures: captures.clone(),
            host: host.clone(),
            peer_copy_bytes: session.peer_copy_bytes,
        });
        let collectives = Arc::new(Collectives {
            channel: channel.clone(),
            coherence: coherence.clone(),
            streams: streams.clone(),
            captures: captures.clone(),
            addresses: addresses.clone(),
            host_memory: host_memory.clone(),
            peer_copy_bytes: session.peer_copy_bytes,
        });
        let modules = Arc::new(Modules {
            channel: channel.clone(),
            gpus: gpus.clone(),
            addresses: addresses.clone(),
            host_memory: host_memory.clone(),
            copies: copies.clone(),
            sending: Default::default(),
            preloads: session.preloads,
        });
        let launches = Arc::new(Launches {
            gpus: gpus.clone(),
            coherence: coherence.clone(),
            pointers: pointers.clone(),
            captures: captures.clone(),
        });
        let graph_memory = Arc::new(GraphMemory {
            addresses: addresses.clone(),
            memory: memory.clone(),
            allocations: Default::default(),
        });
        let instances = Arc::new(Instances {
            channel: channel.clone(),
            gpus: gpus.clone(),
            streams: streams.clone(),
            graphs: graphs.clone(),
            graph_memory: graph_memory.clone(),
        });
        let replays = Arc::new(Replays {
            channel: channel.clone(),
            coherence: coherence.clone(),
            streams: streams.clone(),
            events: events.clone(),
            copies: copies.clone(),
            collectives: collectives.clone(),
            captures: captures.clone(),
            graph_memory: graph_memory.clone(),
            instances: instances.clone(),
            branches: Branches { channel: channel.clone(), streams: streams.clone() },
        });
        Self {
            id: session.process,
            channel,
            service: None,
            gpus,
            coherence,
            graphs,
            streams,
            events,
            addresses,
            memory,
            host_memory,
            pages,
            copies,
            collectives,
            modules,
            launches,
            captures,
            graph_memory,
            instances,
            replays,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let service = self.service.take();
        if self.channel.check_not_forked().is_err() {
            // The thread is the parent's. Its share of the channel keeps the rings open here.
            return std::mem::forget(service);
        }
        self.channel.close();
        if let Some(service) = service {
            service.join();
        }
        self.coherence.iter().for_each(|coherence| coherence.abandon());
    }
}
