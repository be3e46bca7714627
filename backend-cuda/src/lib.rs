//! The Device trait on NVIDIA's driver.
