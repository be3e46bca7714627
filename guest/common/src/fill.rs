//! Fills.

use evenbeat_core::device::Region;
use evenbeat_guest::Until;

use crate::abi::Abi;
use crate::ffi::{Handle, Ptr};
use crate::runtime::Runtime;
use crate::status::Result;

pub struct Fill {
    to: Region,
    pattern: [u8; 4],
}

impl Fill {
    pub fn row<const N: usize>(to: Ptr, element: [u8; N], count: u64) -> Self {
        let to = Region::linear(to.addr().unwrap_or_default(), count.saturating_mul(N as u64));
        Self { to, pattern: std::array::from_fn(|at| element[at % N]) }
    }

    pub fn rows(self, height: u64, row_pitch: u64) -> Self {
        Self { to: Region { height, row_pitch, ..self.to }, ..self }
    }

    pub fn layers(self, depth: u64, rows: u64) -> Self {
        let rows = if rows == 0 { self.to.height } else { rows };
        let layer_pitch = self.to.row_pitch.saturating_mul(rows);
        Self { to: Region { depth, layer_pitch, ..self.to }, ..self }
    }

    /// With no stream it is the call that may wait, in the null stream.
    pub fn run(self, rt: &'static Runtime, stream: Option<Handle>) -> Result {
        // NVIDIA's driver does not wait for a fill of GPU memory, nor AMD's for one from its start.
        let start = rt.process.addresses().locate(self.to.addr);
        let eager =
            start.is_some_and(|it| (it.offset == 0 || rt.abi == Abi::Cuda) && rt.is_plain(&it));
        let until = if eager || stream.is_some() { Until::Enqueued } else { Until::Done };
        let stream = rt.stream(stream.unwrap_or_default())?;
        Ok(rt.process.copies().fill(stream, self.to, self.pattern, until)?)
    }
}
