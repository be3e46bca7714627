//! The built-in GPU kernels and their built code.
