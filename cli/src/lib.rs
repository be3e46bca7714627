//! Runs GPU work on a remote GPU through an encrypted stream of fixed-size records at a fixed
//! rate, so that sizes and timing tell an observer nothing.
//!
//! A program gets a [`Session`] from `evenbeat run` with [`Session::inherit`], or makes its own
//! with [`Session::connect`]. Work goes in a [`Stream`], or in a [`Graph`] to be launched many
//! times. A [`StreamSet`] splits it among several GPUs.
//!
//! Here `scale.hsaco` is the built code of a kernel that multiplies each thread's number by a factor.
//!
//! ```standalone_crate
//! use evenbeat::{Grid, Session};
//!
//! # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/example.rs")); }
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # example::enter();
//! let session = Session::inherit()?;
//! let gpu = session.gpu();
//! let scale = gpu.load(&std::fs::read("scale.hsaco")?)?.kernel("scale")?;
//! let stream = gpu.stream()?;
//! let numbers = stream.upload(&[1.0_f32, 2.0, 3.0])?;
//! stream.launch(&scale, Grid::new(1, 3), &[&numbers, &10.0_f32])?;
//! assert_eq!(stream.download(&numbers)?, [10.0, 20.0, 30.0]);
//! # Ok(())
//! # }
//! ```
//!
//! The same kernel in a graph, which is sent once and replayed:
//!
//! ```standalone_crate
//! # use evenbeat::{Grid, Session, Work};
//! # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/example.rs")); }
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # example::enter();
//! # let session = Session::inherit()?;
//! # let gpu = session.gpu();
//! # let scale = gpu.load(&std::fs::read("scale.hsaco")?)?.kernel("scale")?;
//! let stream = gpu.stream()?;
//! let numbers = stream.upload(&[1.0_f32, 2.0, 3.0])?;
//! let times = |factor: f32| Work::kernel(&scale, Grid::new(1, 3), &[&numbers, &factor]);
//! let mut graph = gpu.graph()?;
//! let first = graph.add(times(2.0)?, &[])?;
//! graph.add(times(5.0)?, &[first])?;
//! let mut instance = graph.instantiate()?;
//! for _ in 0..3 {
//!     stream.replay(&mut instance)?;
//! }
//! assert_eq!(stream.download(&numbers)?, [1000.0, 2000.0, 3000.0]);
//! # Ok(())
//! # }
//! ```

pub use evenbeat_api::*;
