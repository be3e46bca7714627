//! The queries of `libhsa-runtime64.so`, which `rocminfo` and the compilers' searches for a target make.
//!
//! There is one agent for the CPU and one for each GPU. An agent's handle is its node's number plus
//! one, and names its instruction set too. A GPU has two pools, and nothing can be allocated from either.

use std::ffi::c_char;

use bytemuck::{Pod, bytes_of};
use evenbeat_core::device::AmdInfo;
use evenbeat_core::limits::QUEUES;
use evenbeat_guest_common::ffi::{Out, Ptr};
use evenbeat_guest_common::gpu_choice::{serial_text, visible_to_rocm};
use evenbeat_guest_common::status::{Error, Result};

use crate::gpus::{self, Gpu, code_of, padded};

/// Values of `hsa_status_t`.
const FAILED: u32 = 0x1000;
const INVALID_ARGUMENT: u32 = 0x1001;
const INVALID_AGENT: u32 = 0x1004;
const OUT_OF_RESOURCES: u32 = 0x1008;

const CPU: u64 = 1;
/// The segments of a GPU's pools, which are the low byte of their handles.
const GLOBAL: u64 = 0;
const GROUP: u64 = 3;

/// Is given each handle in turn, until it returns anything but success.
type Visitor = Option<extern "C" fn(u64, Ptr) -> u32>;

/// The bytes of an attribute's value, whose type only its number tells.
type Answer = Result<Vec<u8>>;

calls! {
    enter;
    hsa_init() => gpus::all().map(drop);
    hsa_shut_down() => Ok(());
    hsa_status_string(status: u32, text: Out<*const c_char>) => text.set(describe(status));
    hsa_system_get_info(attribute: u32, out: Out<u8>) => set(&out, of_system(attribute));
    hsa_agent_get_info(agent: u64, attribute: u32, out: Out<u8>) =>
        set(&out, of_agent(agent, attribute));
    hsa_isa_get_info_alt(isa: u64, attribute: u32, out: Out<u8>) =>
        set(&out, of_isa(gpu(isa)?, attribute));
    hsa_isa_get_info(isa: u64, attribute: u32, _index: u32, out: Out<u8>) =>
        set(&out, of_isa(gpu(isa)?, attribute));
    hsa_amd_memory_pool_get_info(pool: u64, attribute: u32, out: Out<u8>) =>
        set(&out, of_pool(pool, attribute));
}

#[unsafe(no_mangle)]
extern "C" fn hsa_iterate_agents(visitor: Visitor, data: Ptr) -> u32 {
    iterate(visitor, data, || {
        let visible = visible_to_rocm(gpus::all()?.len());
        Ok([CPU].into_iter().chain(visible.iter().map(|gpu| CPU + u64::from(gpu.node()))).collect())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hsa_agent_iterate_isas(agent: u64, visitor: Visitor, data: Ptr) -> u32 {
    iterate(
        visitor,
        data,
        || if agent == CPU { Ok(vec![]) } else { gpu(agent).map(|_| vec![agent]) },
    )
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_agent_iterate_memory_pools(agent: u64, visitor: Visitor, data: Ptr) -> u32 {
    let pools = |_| [GLOBAL, GROUP].map(|segment| agent << 8 | segment).into();
    iterate(visitor, data, || if agent == CPU { Ok(vec![]) } else { gpu(agent).map(pools) })
}

fn enter(call: impl FnOnce() -> Result) -> u32 {
    let codes = [
        (Error::InvalidValue, INVALID_ARGUMENT),
        (Error::InvalidDevice, INVALID_AGENT),
        // AMD's runtime gives this where there is no driver.
        (Error::NoDevice, OUT_OF_RESOURCES),
    ];
    code_of(call, &codes, FAILED)
}

/// A visitor's own status is passed on as it is.
fn iterate(visitor: Visitor, data: Ptr, list: impl FnOnce() -> Result<Vec<u64>>) -> u32 {
    let Some(visit) = visitor else { return INVALID_ARGUMENT };
    let mut handles = Vec::new();
    let listed = enter(|| list().map(|all| handles = all));
    let visited = handles.into_iter().map(|handle| visit(handle, data));
    [listed].into_iter().chain(visited).find(|&status| status != 0).unwrap_or(0)
}

fn describe(status: u32) -> *const c_char {
    let text = match status {
        0 => c"HSA_STATUS_SUCCESS: done",
        1 => c"HSA_STATUS_INFO_BREAK: the caller ended the search",
        FAILED => c"HSA_STATUS_ERROR: in an evenbeat session HSA only lists the GPUs",
        INVALID_ARGUMENT => c"HSA_STATUS_ERROR_INVALID_ARGUMENT: an argument is wrong",
        INVALID_AGENT => c"HSA_STATUS_ERROR_INVALID_AGENT: the session has no such GPU",
        OUT_OF_RESOURCES => {
            c"HSA_STATUS_ERROR_OUT_OF_RESOURCES: there is no session with an AMD GPU"
        }
        _ => c"an unknown error",
    };
    text.as_ptr()
}

fn gpu(agent: u64) -> Result<Gpu> {
    let index = agent.checked_sub(CPU + 1).ok_or(Error::InvalidDevice)?;
    gpus::all()?.get(index as usize).copied().ok_or(Error::InvalidDevice)
}

fn set(out: &Out<u8>, answer: Answer) -> Result {
    answer?.into_iter().enumerate().try_for_each(|(at, byte)| out.set_at(at, byte))
}

fn value(value: impl Pod) -> Answer {
    Ok(bytes_of(&value).to_vec())
}

fn flag(is: bool) -> Answer {
    value(u8::from(is))
}

fn word(word: u32) -> Answer {
    value(word)
}

fn name(text: &str) -> Answer {
    value(padded::<64>(text))
}

/// By the numbers of `hsa_system_info_t`.
fn of_system(attribute: u32) -> Answer {
    match attribute {
        // The versions of HSA and of AMD's extensions, of which it has the oldest calls.
        0 | 1 | 0x207 => value(1_u16),
        0x208 => value(0_u16),
        // The timer's rate, and the longest wait.
        3 => value(1_000_000_000_u64),
        4 => value(u64::MAX),
        // It is little-endian, with large addresses.
        5 => word(0),
        6 => word(1),
        7 => value([0_u8; 128]),
        // Shared virtual memory, MWAITX, DMA buffers, and calls for virtual memory.
        0x201..=0x205 => flag(false),
        0x206 => flag(gpus::all()?.iter().all(|gpu| gpu.info.arch.contains("xnack+"))),
        _ => Err(Error::InvalidValue),
    }
}

/// By the numbers of `hsa_agent_info_t` and `hsa_amd_agent_info_t`.
fn of_agent(agent: u64, attribute: u32) -> Answer {
    let own = if agent == CPU { of_cpu(attribute) } else { of_gpu(agent, gpu(agent)?, attribute)? };
    own.map_or_else(|| of_any_agent(agent, attribute), Ok)
}

/// What all agents share, and zeros for what the server does not say or the CPU does not have.
fn of_any_agent(agent: u64, attribute: u32) -> Answer {
    match attribute {
        // Large addresses, and rounding to the nearest.
        3 => word(1),
        5 => word(2),
        16 | 0xa004 => word((agent - CPU) as u32),
        21 | 22 => value(1_u16),
        0xa001 => word(64),
        0xa113 => value(CPU),
        24 | 0xa010 | 0xa013 => flag(false),
        7 => value([0_u16; 3]),
        9 => value([0_u32; 3]),
        18 => value([0_u32; 4]),
        20 => value([0_u8; 128]),
        19 | 0xa114 | 0xa115 => value(0_u64),
        2 | 4 | 6 | 8 | 10..=15 | 17 | 0xa000..=0xa008 | 0xa00a..=0xa00d | 0xa00f | 0xa012 => {
            word(0)
        }
        0xa107..=0xa10b | 0xa110..=0xa112 => word(0),
        _ => Err(Error::InvalidValue),
    }
}

fn of_cpu(attribute: u32) -> Option<Vec<u8>> {
    match attribute {
        0 | 1 | 0xa009 => name("CPU"),
        // The full profile.
        4 => word(1),
        0xa002 => word(std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)),
        0xa011 => value(*b"CPU-XX\0"),
        _ => return None,
    }
    .ok()
}

fn of_gpu(agent: u64, gpu: Gpu, attribute: u32) -> Result<Option<Vec<u8>>> {
    let info = gpu.info;
    let answer = match attribute {
        0 => name(info.arch.split(':').next().unwrap_or_default()),
        1 => name("AMD"),
        // It takes kernels, and is a GPU.
        2 | 17 => word(1),
        6 => word(info.wave_size),
        7 => of_isa(gpu, 12),
        8 => of_isa(gpu, 13),
        9 => of_isa(gpu, 14),
        10 => word(u32::MAX),
        12 => word(QUEUES as u32),
        18 => value([0, info.l2_bytes, 0, 0]),
        19 => value(agent),
        24 => flag(true),
        0xa000 => word(info.chip()),
        0xa002 | 0xa014 => word(info.cus()),
        0xa003 => word(info.clock_khz / 1000),
        0xa006 => word(gpus::place_of(gpu) as u32),
        0xa007 => word(info.memory_bus_bits),
        0xa008 => word(info.memory_clock_khz / 1000),
        0xa009 => name(&info.name),
        0xa00a => word(info.cu_waves()),
        0xa00b => word(info.cu_simds()),
        // Programs divide by its engines, and by the arrays in each.
        0xa00c | 0xa111 => word(info.dies()),
        0xa00d => word(1),
        0xa010 => flag(info.cooperative),
        0xa011 => value(padded::<21>(&serial_text(gpu.id))),
        0xa012 => word(info.amd.attribute(AmdInfo::REVISION).unwrap_or(0)),
        0xa015 => value(gpu.status()?.free_bytes),
        0xa016 => value(u64::from(info.timer_khz) * 1000),
        0xa112 => word(gpu.id.node()),
        _ => return Ok(None),
    };
    answer.map(Some)
}

/// By the numbers of `hsa_isa_info_t`.
fn of_isa(gpu: Gpu, attribute: u32) -> Answer {
    let name = format!("amdgcn-amd-amdhsa--{}\0", gpu.info.arch);
    match attribute {
        0 => word(name.len() as u32),
        1 => Ok(name.into()),
        // Large addresses, the base profile, and rounding to the nearest.
        5 => value([0_u8, 1]),
        6 => value([1_u8, 0]),
        7 | 8 => value([0_u8, 0, 1]),
        9 => flag(true),
        12 => value(gpu.info.max_block.map(|threads| threads as u16)),
        13 => word(gpu.info.max_block_threads),
        14 => value([u32::MAX; 3]),
        16 => value(u64::MAX),
        17 => word(0),
        _ => Err(Error::InvalidValue),
    }
}

/// By the numbers of `hsa_amd_memory_pool_info_t`.
fn of_pool(pool: u64, attribute: u32) -> Answer {
    const COARSE_GRAINED: u32 = 4;
    let info = gpu(pool >> 8).or(Err(Error::InvalidValue))?.info;
    match (attribute, pool & 0xff) {
        (0, segment @ (GLOBAL | GROUP)) => word(segment as u32),
        (1, GLOBAL) => word(COARSE_GRAINED),
        (1, GROUP) => word(0),
        (2, GLOBAL) => value(info.arena.len),
        (2, GROUP) => value(u64::from(info.block_shared_bytes)),
        (5 | 15, _) => flag(false),
        (6 | 7 | 16 | 18, _) => value(0_u64),
        // It is on the GPU.
        (17, _) => word(1),
        _ => Err(Error::InvalidValue),
    }
}
