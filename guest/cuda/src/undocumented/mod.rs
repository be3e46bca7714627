//! All that rests on behaviour that NVIDIA does not document.
//!
//! It was observed with the driver and the libraries of CUDA 13.0 on an H100. The notes of ZLUDA
//! and LUPINE gave the meaning of most tables. Any release may change it, so a runtime or a driver
//! that has not been tested gets a warning.

mod handshake;
mod nvml_table;
pub mod tables;
pub mod tensor_map;
