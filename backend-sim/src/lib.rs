//! A deterministic simulated AMD GPU.
