//! NVML's private table, without which `nvidia-smi` does not start.
//!
//! Its first word is its size, and the rest are functions. `nvidia-smi` 580 passes over a null one.

use std::sync::LazyLock;

use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, padded, require};
use evenbeat_guest_common::gpu_choice::pci_bus_id;
use evenbeat_guest_common::monitor::process_name;

use crate::nvml::usage::{self, NO_MIG, User, list_users};
use crate::nvml::{Return, anytime, enter, gpu, nth, set_text};

const ID: [u8; 16] = 0xc4fe3e6c_c98f6c4e_a327ee69_6e12f7c4_u128.to_be_bytes();

/// What this table's lists have after a process's ID and memory.
#[repr(C)]
struct Details {
    mig: [u32; 2],
    protected_bytes: u64,
    name: [u8; 4096],
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInternalGetExportTable(table: Out<Ptr>, id: In<[u8; 16]>) -> Return {
    static TABLE: LazyLock<[Ptr; 256]> = LazyLock::new(|| {
        let mut table = [Ptr::NULL; 256];
        table[0] = Ptr(size_of_val(&table));
        for (slot, function) in [
            (81, get_bus_id as *const ()),
            (108, usage::nvmlDeviceGetEnforcedPowerLimit as *const ()),
            (213, list_computing as *const ()),
            (214, usage::nvmlDeviceGetGraphicsRunningProcesses as *const ()),
            (215, usage::nvmlDeviceGetMPSComputeRunningProcesses as *const ()),
        ] {
            table[slot] = Ptr::of(function);
        }
        table
    });
    anytime(|| require(*id.get()? == ID).and_then(|()| table.set(Ptr::of(TABLE.as_ptr()))))
}

extern "C" fn get_bus_id(index: u32, id: Out<u8>, room: u32) -> Return {
    enter(|| set_text(&id, room, &pci_bus_id(nth(index.into())?.id)))
}

extern "C" fn list_computing(of: Handle, count: Out<u32>, list: Out<User<Details>>) -> Return {
    let details = |pid| Details {
        mig: NO_MIG,
        protected_bytes: 0,
        name: padded(&process_name(pid).unwrap_or_default()),
    };
    enter(|| list_users(gpu(of)?, &count, &list, details))
}
