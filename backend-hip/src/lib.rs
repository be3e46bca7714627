//! The Device trait on AMD's HIP runtime.
