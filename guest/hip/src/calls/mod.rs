//! Every exported function, by subject. The crate's first page says how to add one.

pub mod array;
mod attribute;
mod common;
mod context;
mod copy;
mod device;
mod fill;
mod function;
mod graph;
mod half;
mod launch;
mod launch_config;
mod library;
mod memory;
mod module;
mod per_thread;
mod pointer;
mod profiler;
mod properties;
mod registration;
mod rtc;
mod status;
mod stream;
mod strided;
mod texture;
mod texture_reference;
