//! Starting the runtime, and its answers about the machine.

use std::sync::Once;

use evenbeat_backend_sim::{CLOCK_KHZ, TIMER_KHZ};

use crate::abi::{Answer, Context, Out, Status, Unused, deliver, iterate};
use crate::agent::{Agent, PROCESSOR, UNITS};
use crate::machine::target;
use crate::{memory, processor, signal};

#[unsafe(no_mangle)]
extern "C" fn hsa_init() -> Status {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        start(processor::run);
        start(signal::run_handlers);
    });
    Status::OK
}

/// Without this thread the program would hang, so its panic must end the program.
fn start(body: fn() -> !) {
    std::thread::spawn(move || {
        let _ = std::panic::catch_unwind(body);
        std::process::abort()
    });
}

#[unsafe(no_mangle)]
extern "C" fn hsa_system_get_info(attribute: u32, answer: Answer) -> Status {
    const TIMESTAMP: u32 = 2;
    const TIMESTAMP_FREQUENCY: u32 = 3;
    const SHARED_MEMORY: u32 = 0x201;
    const SHARED_BY_DEFAULT: u32 = 0x202;
    const VIRTUAL_MEMORY: u32 = 0x205;
    match attribute {
        TIMESTAMP => answer.put(signal::now()),
        TIMESTAMP_FREQUENCY => answer.put(1_000_000_000_u64),
        SHARED_MEMORY | SHARED_BY_DEFAULT => answer.put(false),
        VIRTUAL_MEMORY => answer.put(true),
        _ => Status::INVALID_ARGUMENT,
    }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_system_extension_supported(_: u16, _: u16, _: u16, has: Out<bool>) -> Status {
    deliver(has, Ok(false))
}

#[unsafe(no_mangle)]
extern "C" fn hsa_agent_extension_supported(
    extension: u16,
    _: Agent,
    major: u16,
    minor: u16,
    has: Out<bool>,
) -> Status {
    hsa_system_extension_supported(extension, major, minor, has)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_system_get_major_extension_table(_: u16, _: u16, _: usize, _: Unused) -> Status {
    Status::INVALID_ARGUMENT
}

#[unsafe(no_mangle)]
extern "C" fn hsa_iterate_agents(
    visit: extern "C" fn(Agent, Context) -> Status,
    context: Context,
) -> Status {
    iterate([Agent::CPU, Agent::GPU], |agent| visit(agent, context))
}

#[unsafe(no_mangle)]
extern "C" fn hsa_agent_iterate_isas(
    _: Agent,
    visit: extern "C" fn(u64, Context) -> Status,
    context: Context,
) -> Status {
    visit(1, context)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_isa_get_info_alt(_: u64, attribute: u32, answer: Answer) -> Status {
    const NAME_LENGTH: u32 = 0;
    const NAME: u32 = 1;
    let name = format!("amdgcn-amd-amdhsa--{}", target());
    match attribute {
        NAME_LENGTH => answer.put(name.len() as u32 + 1),
        NAME => answer.text(&name),
        _ => Status::INVALID_ARGUMENT,
    }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_agent_get_info(agent: Agent, attribute: u32, answer: Answer) -> Status {
    // The numbers are those of `hsa_agent_info_t`, and from 0xa000 of `hsa_amd_agent_info_t`.
    match attribute {
        0 => answer.text(&PROCESSOR),
        4 => answer.put(0_u32),                           // base profile
        6 => answer.put(64_u32),                          // wave size
        7 => answer.put([1024_u16; 3]),                   // block dimensions
        8 => answer.put(1024_u32),                        // block threads
        14 => answer.put(1_u32 << 17),                    // packets in a queue
        17 => answer.put(u32::from(agent == Agent::GPU)), // device type
        18 => answer.put([16_u32 << 10, 8 << 20, 0, 0]),  // caches
        21 | 22 => answer.put(1_u16),                     // version
        // HIP knows how to align a pitch only on a GPU with images, so it claims them.
        20 => answer.put(std::array::from_fn::<u8, 128, _>(|at| if at == 0 { 1 << 1 } else { 0 })),
        0x3003 | 0x3004 => answer.put([16_384_u32; 2]),
        0x3007 => answer.put([16_384_u32; 3]),
        0x3000..=0x300b => answer.put(16_384_u32),
        0xa001 => answer.put(64_u32), // cache line
        0xa002 | 0xa014 => answer.put(UNITS),
        0xa003 | 0xa008 => answer.put(CLOCK_KHZ / 1000), // core and memory clocks, in MHz
        0xa007 => answer.put(4096_u32),                  // memory bus
        0xa009 => answer.text("Simulated GPU"),
        0xa00a => answer.put(32_u32),     // waves of a unit
        0xa00b => answer.put(4_u32),      // SIMDs of a unit
        0xa00e => answer.put([0_u64; 2]), // registers that flush the host's writes
        0xa010 => answer.put(true),       // cooperative launches
        0xa011 => answer.text("GPU-0000000000000001"),
        0xa013 => answer.put(false), // the host reaches GPU memory
        0xa015 => answer.put(memory::free_gpu_bytes()),
        0xa016 => answer.put(u64::from(TIMER_KHZ) * 1000),
        0xa10a => answer.put(2_u32), // copy engines
        0xa114 => answer.put(0_u64), // memory properties
        0xa000 | 0xa004 | 0xa006 | 0xa00f | 0xa012 => answer.put(0_u32), // PCI and driver numbers
        _ => Status::INVALID_ARGUMENT,
    }
}
