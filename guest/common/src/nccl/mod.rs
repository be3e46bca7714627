//! NCCL's interface, which RCCL shares.
//!
//! Its calls need the streams and the memory of the HIP or CUDA library, so they are a part of those. The
//! stand-ins for `libnccl` and `librccl`, from `guest/common/nccl.c`, pass each to [`call`] by its name.
//!
//! | module | holds |
//! | --- | --- |
//! | `communicators` | making, asking about and ending communicators |
//! | `operations` | the collectives, and operators of the program's own |
//! | `group` | the calls that a thread has yet to enqueue |
//! | `status` | error codes, and their words |

mod communicators;
mod group;
mod operations;
mod status;

use std::panic::{AssertUnwindSafe, catch_unwind};

use evenbeat_core::collective::Kind;

use self::operations::{Site, Transfer};
use self::status::{Code, Error, Result};
use crate::entry::from_word;
use crate::ffi::{In, Out, Ptr};
use crate::runtime::Runtime;

/// The latest NCCL whose symbols the stand-ins have.
const VERSION: i32 = 23203;

/// As many words as any call takes. Those past a call's last mean nothing.
pub type Arguments = [u64; 9];

/// Makes a call, and gives its result as a word. `attach` gives the runtime, for the calls that need one.
///
/// # Safety
///
/// The arguments are what NCCL's header declares for that name, with a pointer in place of an ID.
pub unsafe fn call(
    name: In<u8>,
    arguments: &Arguments,
    attach: fn() -> crate::status::Result<&'static Runtime>,
) -> u64 {
    let run = || {
        let name = name.text().ok().and_then(|it| it.to_str().ok()).unwrap_or_default();
        match name {
            "ncclGetErrorString" => status::describe(arguments[0] as u32).0 as u64,
            "ncclGetLastError" => status::last().0 as u64,
            // SAFETY: the caller's promise.
            _ => unsafe { dispatch(name, arguments, attach) }
                .inspect_err(group::spoil)
                .map_or_else(|error| error.report(name) as u64, |()| 0),
        }
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or(Code::Internal as u64)
}

/// # Safety
///
/// As for [`call`].
unsafe fn dispatch(
    name: &str,
    arguments: &Arguments,
    attach: fn() -> crate::status::Result<&'static Runtime>,
) -> Result {
    let rt = || attach().map_err(Error::from);
    /// Each name comes with its arguments, which take whatever types their uses ask for.
    macro_rules! table {
        ($($($name:literal)|+ ($($arg:ident),*) => $body:expr;)*) => {
            match name {
                $($($name)|+ => {
                    let [$($arg,)* ..] = *arguments;
                    // SAFETY: the caller's promise.
                    $(let $arg = unsafe { from_word($arg) };)*
                    $body
                })*
                _ => Err(Error::unsupported("this call")),
            }
        };
    }
    let plain = |kind, from, to, count, element, site| {
        operations::transfer(rt()?, kind, Transfer { from, to, count, element }, site)
    };
    let rooted = |kind: fn(u8) -> Kind, root, from, to, count, element, site| {
        plain(kind(operations::rank(root)?), from, to, count, element, site)
    };
    let reducing = |kind: &dyn Fn(_) -> Kind, operator, from, to, count, element, site| {
        operations::reduce(rt()?, (kind, operator), Transfer { from, to, count, element }, site)
    };
    // Each of these forms has one more argument, after the stream.
    let config_at = |index: usize| match name.ends_with("Config") {
        true => operations::check_config(In::at(Ptr(arguments[index] as usize))),
        false => Ok(()),
    };
    let site = |comm, stream| Site { comm, stream };
    table! {
        "ncclGetVersion" (version) => Ok(Out::set(&version, VERSION)?);
        "ncclGetUniqueId" (id) => communicators::make_id(id);
        "ncclCommInitRank" (comm, ranks, id, rank) =>
            communicators::init_rank(rt()?, comm, (rank, ranks), id, In::NULL);
        "ncclCommInitRankConfig" (comm, ranks, id, rank, config) =>
            communicators::init_rank(rt()?, comm, (rank, ranks), id, config);
        "ncclCommInitRankScalable" (comm, ranks, rank, count, ids, config) =>
            communicators::init_rank_scalable(rt()?, comm, (rank, ranks), (count, ids), config);
        "ncclCommInitAll" (comms, count, devices) => communicators::init_all(rt()?, comms, count, devices);
        "ncclCommSplit" (parent, colour, key, comm, config) =>
            communicators::split(rt()?, parent, (colour, key), comm, config);
        "ncclCommShrink" (parent, excluded, count, comm, config, flags) =>
            communicators::shrink(rt()?, parent, (excluded, count), comm, config, flags);
        "ncclCommFinalize" (comm) => communicators::finalize(rt()?, comm);
        "ncclCommDestroy" (comm) => communicators::destroy(rt()?, comm);
        "ncclCommAbort" (comm) => communicators::abort(rt()?, comm);
        "ncclCommGetAsyncError" (comm, code) => communicators::get_async_error(rt()?, comm, code);
        "ncclCommCount" (comm, count) => communicators::count(rt()?, comm, count);
        "ncclCommUserRank" (comm, rank) => communicators::user_rank(rt()?, comm, rank);
        "ncclCommQueryProperties" (comm, properties) => communicators::query(rt()?, comm, properties);
        "ncclCommCuDevice" (comm, device) => communicators::device(rt()?, comm, device);

        // Any memory is as good as any other, no data crosses a socket, and nothing is logged.
        "ncclMemAlloc" (ptr, len) => Ok(crate::memory::malloc(rt()?, ptr, len)?);
        "ncclMemFree" (ptr) => if Ptr::is_null(ptr) { Ok(()) } else { Ok(rt()?.free(ptr)?) };
        "ncclCommRegister" (comm, buffer, len, handle) =>
            communicators::register(rt()?, comm, (buffer, len), handle);
        "ncclCommDeregister" | "ncclSetEncryption" | "ncclResetDebugInit"
            | "ncclResetDebugInitInternal" | "ncclCommDump" () => Ok(());

        "ncclGroupStart" () => group::start();
        "ncclGroupEnd" () => group::end(rt);
        "ncclGroupSimulateEnd" () => {
            group::spoil(&Error::unsupported("simulating a group"));
            group::end(rt)
        };
        "ncclRedOpCreatePreMulSum" (operator, scalar, element, residence, comm) =>
            operations::create_operator(rt()?, operator, (scalar, residence), element, comm);
        "ncclRedOpDestroy" (operator, comm) => operations::destroy_operator(rt()?, operator, comm);

        "ncclAllReduce" | "ncclAllReduceConfig" (from, to, count, element, op, comm, stream) => {
            config_at(7)?;
            reducing(&Kind::AllReduce, op, from, to, count, element, site(comm, stream))
        };
        "ncclReduceScatter" | "ncclReduceScatterConfig" (from, to, count, element, op, comm, stream) => {
            config_at(7)?;
            reducing(&Kind::ReduceScatter, op, from, to, count, element, site(comm, stream))
        };
        "ncclReduce" | "ncclReduceConfig" (from, to, count, element, op, root, comm, stream) => {
            let root = config_at(8).and(operations::rank(root))?;
            reducing(&|how| Kind::Reduce(how, root), op, from, to, count, element, site(comm, stream))
        };
        "ncclBroadcast" | "ncclBroadcastConfig" (from, to, count, element, root, comm, stream) => {
            config_at(7)?;
            rooted(Kind::Broadcast, root, from, to, count, element, site(comm, stream))
        };
        "ncclGather" | "ncclGatherConfig" (from, to, count, element, root, comm, stream) => {
            config_at(7)?;
            rooted(Kind::Gather, root, from, to, count, element, site(comm, stream))
        };
        "ncclScatter" | "ncclScatterConfig" (from, to, count, element, root, comm, stream) => {
            config_at(7)?;
            rooted(Kind::Scatter, root, from, to, count, element, site(comm, stream))
        };
        "ncclAllGather" | "ncclAllGatherConfig" (from, to, count, element, comm, stream) => {
            config_at(6)?;
            plain(Kind::AllGather, from, to, count, element, site(comm, stream))
        };
        "ncclAlltoAll" | "ncclAllToAll" | "ncclAlltoAllConfig" (from, to, count, element, comm, stream) => {
            config_at(6)?;
            plain(Kind::AllToAll, from, to, count, element, site(comm, stream))
        };
        "ncclAlltoAllv" | "ncclAllToAllv" (from, sent, starts, to, received, places, element, comm, stream) => {
            let sides = [(from, sent, starts), (to, received, places)];
            operations::all_to_all_v(rt()?, sides, element, site(comm, stream))
        };
        "ncclBcast" (buffer, count, element, root, comm, stream) =>
            rooted(Kind::Broadcast, root, buffer, buffer, count, element, site(comm, stream));
        "ncclSend" (from, count, element, to, comm, stream) =>
            rooted(Kind::Send, to, from, Ptr::NULL, count, element, site(comm, stream));
        "ncclRecv" (to, count, element, from, comm, stream) =>
            rooted(Kind::Receive, from, Ptr::NULL, to, count, element, site(comm, stream));
    }
}
