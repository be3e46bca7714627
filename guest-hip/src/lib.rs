//! A drop-in libamdhip64.so.
