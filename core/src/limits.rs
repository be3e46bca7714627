//! The ceiling on every queue and input that a schedule does not size.

use std::time::Duration;

/// GPUs in a session, on all its servers together.
pub const GPUS: u8 = 64;
/// Connections that take turns with the data of one GPU.
pub const DATA_CONNECTIONS: u8 = 8;
/// The queues of commands that the streams of a GPU are spread over. Each runs on a driver queue.
/// The last takes only copies. On AMD each
/// takes a hardware queue, as do the pipeline's, and a GPU with too many takes turns among them.
pub const QUEUES: usize = 13;
/// Launches that one driver queue may hold. NVIDIA's driver blocks the caller at 1,021.
pub const QUEUE_DEPTH: u64 = 512;
/// Bytes of arguments in one launch.
pub const ARGUMENT_BYTES: usize = 32 << 10;
/// Earlier launches that a launch on one GPU may be coded against.
pub const LAUNCH_HISTORY: usize = 4096;
/// The bytes of those, at each end.
pub const LAUNCH_HISTORY_BYTES: usize = 2 << 20;
/// Bytes in one code object, after decompression.
pub const MODULE_BYTES: usize = 256 << 20;
/// Bytes in one bundle of code objects for several targets, after decompression. Only the chosen one is
/// held in memory.
pub const BUNDLE_BYTES: u64 = 32 << 30;
/// Bytes in a module's encoded table of kernels. Tensile's names take about a kilobyte each.
pub const TABLE_BYTES: usize = 64 << 20;
/// Bytes of different code that a session sends to one server.
pub const CODE_BYTES: u64 = 8 << 30;
/// Bytes in a store of code. A server holds them all in memory during a session.
pub const STORED_CODE_BYTES: u64 = 4 << 30;
/// Different code objects in each of those.
pub const CODE_OBJECTS: u32 = 1 << 18;
/// Bytes in a store of uploads.
pub const KEPT_BYTES: u64 = 512 << 30;
/// Pieces in one. The pieces of a session past this are sent, and not kept.
pub const KEPT_OBJECTS: u32 = 1 << 20;
/// Packs in a store. Each session that adds anything writes one.
pub const PACKS: usize = 64;
/// Workers that may die with one module's code before that is refused.
pub const LOAD_ATTEMPTS: u8 = 3;
/// Modules that a GPU has at once.
pub const MODULES: u32 = 16_384;
/// Code is preloaded only while a GPU has fewer modules than this. PyTorch has about 4,000.
pub const PRELOADS: u32 = 12_288;
/// The GPU memory that preloading leaves free, for other loads and for kernels' private memory.
pub const PRELOAD_MARGIN: u64 = 1 << 30;
/// How long a load waits for running kernels of which none ends. It is then refused, since they may
/// be waiting for it.
pub const LOAD_WAIT: Duration = Duration::from_secs(300);
/// How long a process waits for room on a GPU that kernels fill, while none of their blocks ends. It then
/// fails, since they may be waiting for it.
pub const ROOM_WAIT: Duration = Duration::from_secs(300);
/// How long work waits in a queue behind a kernel that the program did not put ahead of it. Its process then
/// fails, since the kernel may be waiting for it.
pub const QUEUE_WAIT: Duration = Duration::from_secs(300);
/// How long an [isolated](crate::device::Isolation) step waits for kernels of which none ends, before it
/// preempts them.
pub const PREEMPTION_WAIT: Duration = Duration::from_secs(1);
/// How long it waits where it cannot. Its process then fails, since they may be waiting for it.
pub const ISOLATION_WAIT: Duration = Duration::from_secs(300);
/// How long a driver may take over one of the pipeline's submissions before its worker gives up.
pub const DRIVER_STALL: Duration = Duration::from_secs(15);
/// Live allocations in a session.
pub const ALLOCATIONS: usize = 1 << 20;
/// Processes attached to a session at once.
pub const PROCESSES: usize = 256;
/// The nearest of the processes that one was forked from, whose memory it is kept out of.
pub const ANCESTORS: usize = 64;
/// Live streams of one process.
pub const STREAMS: usize = 16_384;
/// Live events of one process.
pub const EVENTS: usize = 1 << 20;
/// Events that a session's processes have exported, and still have.
pub const SHARED_EVENTS: usize = 1 << 16;
/// Unsettled operations in one stream. One more blocks the program's call.
pub const STREAM_OPS: u64 = 8192;
/// Unsettled operations in one process, beyond which a stream may hold only [`STREAM_OPS_ASSURED`].
pub const PROCESS_OPS: u64 = 65_536;
/// Unsettled operations that a stream may hold however busy the others are.
pub const STREAM_OPS_ASSURED: u64 = 16;
/// Bytes of bulk data or code in one message between a program and its client.
pub const PIECE_BYTES: usize = 256 << 10;
/// The format and arguments of one `printf` of a kernel's, strings included. The rest is cut off.
pub const PRINT_BYTES: usize = 1 << 20;
/// Kernels' text that waits for a process whose output is blocked. Any more is dropped.
pub const UNREAD_TEXT_BYTES: usize = 64 << 20;
/// Bytes in one encoded message of any kind, but for one that holds a [table of kernels](TABLE_BYTES).
pub const MESSAGE_BYTES: usize = 4 << 20;
/// Ranks that one process has in communicators.
pub const COMMUNICATORS: usize = 1024;
/// Calls in one group of collectives, on one GPU.
pub const GROUP_CALLS: usize = 16_384;
/// How long the ranks of a new communicator wait for the rest. That is PyTorch's longest default timeout.
pub const JOIN_WAIT: Duration = Duration::from_secs(1800);
/// How long processes whose ranks wait for each other may all do nothing on a GPU. Their communicators then
/// break, since each may be waiting for its own call before it makes the next. It also takes the place of
/// [`QUEUE_WAIT`] behind a collective.
pub const RANKS_WAIT: Duration = Duration::from_secs(1800);
/// Inputs of collectives that a client holds for ranks that have yet to call. Other calls wait for those.
pub const BUFFERED_BYTES: u64 = 256 << 20;
/// How long a process whose stream waits for a broken communicator has to abort that. It then fails.
pub const ABORT_WAIT: Duration = Duration::from_secs(2);
/// Graphs and nodes of one process, together.
pub const GRAPH_NODES: usize = 1 << 22;
/// Queues, or streams, that the branches of a graph are spread over.
pub const STRANDS: usize = 4;
/// The memory in which a server keeps one GPU's cached graphs. A graph that finds no room there is
/// launched node by node.
pub const CACHED_GRAPH_BYTES: u64 = 256 << 20;
