//! Tells the user when reserved units may keep a library from its tuned kernels.

use evenbeat_core::device::DeviceInfo;
use evenbeat_guest_common::stderr::print_once;

/// How the names of its kernels begin, for each library that chooses them by the count of units.
const LIBRARIES: [(&str, &[&str]); 3] = [
    ("rocBLAS or hipBLASLt", &["Cijk_", "Custom_Cijk_"]),
    ("MIOpen", &["MIOpen", "miopen", "igemm_", "naive_conv_"]),
    ("aiter", &["_ZN5aiter"]),
];

/// The program has looked up a kernel of that name, in a module or among those that it has registered.
pub fn mention(kernel: &str, gpu: &DeviceInfo) {
    let has_it = |(_, starts): &&(_, &[&str])| starts.iter().any(|it| kernel.starts_with(it));
    if let Some((library, _)) = LIBRARIES.iter().find(has_it).filter(|_| gpu.reserved_units > 0) {
        print_once(&format!(
            "{library} chooses kernels by the count of compute units, and reserving some leaves {}, so \
             it may choose slower ones; `--mode wire` reserves none",
            gpu.compute_units
        ));
    }
}
