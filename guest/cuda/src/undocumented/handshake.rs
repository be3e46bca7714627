//! The answer that NVIDIA's runtime wants from a driver before it starts.
//!
//! It is a checksum of things that both know, all within the program's process, and protects
//! nothing of evenbeat's.

use evenbeat_guest_common::gpu_choice::uuid;
use hmac::{Mac, SimpleHmac};
use md2::Md2;

use crate::init::warn_untested;
use crate::runtime::Runtime;

/// The runtimes that this library has run under.
const TESTED: [u32; 8] = [12010, 12040, 12060, 12080, 12090, 13000, 13010, 13020];
const KEY: [u8; 16] = 0x146a_ddae_53a9_a752_aa08_4136_0bf5_5a9f_u128.to_be_bytes();

/// `question` is the runtime's version plus 0, 1 or 2. `addresses` are those of the runtime's
/// table, of the table for this, and of its function.
pub fn answer(rt: &Runtime, question: u32, seconds: u64, addresses: [usize; 3]) -> [u8; 16] {
    let version = question / 10 * 10;
    if !TESTED.contains(&version) {
        warn_untested("a runtime in this program", version);
    }
    match question % 10 {
        0 => return 0x8ed3_83aa_1f4c_d1e8_3341_181c_03cb_675c_u128.to_le_bytes(),
        1 => return 0x8ed3_83aa_1f4c_d1e8_1841_181c_03cb_675c_u128.to_le_bytes(),
        _ => {}
    }
    let mut mac = SimpleHmac::<Md2>::new_from_slice(&KEY).expect("HMAC takes any key");
    // SAFETY: this only reads the thread's own ID.
    let thread = unsafe { libc::pthread_self() } as u32;
    mac.update(
        [rt.version(), question, std::process::id(), thread].map(u32::to_ne_bytes).as_flattened(),
    );
    mac.update(addresses.map(usize::to_ne_bytes).as_flattened());
    mac.update(&seconds.to_ne_bytes());
    for gpu in rt.gpus() {
        mac.update(&uuid(gpu));
        // Its PCI domain, bus and device.
        mac.update([0, gpu.0.into(), 0].map(u32::to_ne_bytes).as_flattened());
    }
    mac.finalize().into_bytes().into()
}
