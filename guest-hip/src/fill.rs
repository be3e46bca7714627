//! Fills.

use evenbeat_core::device::Region;
use evenbeat_guest::Until;

use crate::entry::api;
use crate::ffi::{Handle, Pitched, Ptr, Size3};
use crate::status::Status;

/// A fill of one, two or three dimensions, in the null stream or in a given one.
macro_rules! fills {
    ($($now:ident, $later:ident($($arg:ident: $type:ty),*) = $fill:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $now($($arg: $type),*) -> Status {
            $fill.run(None)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $later($($arg: $type,)* stream: Handle) -> Status {
            $fill.run(Some(stream))
        }
    )*};
}

fills! {
    hipMemset, hipMemsetAsync(to: Ptr, value: i32, len: u64) = Fill::row(to, [value as u8], len);
    hipMemsetD8, hipMemsetD8Async(to: Ptr, value: u8, count: u64) = Fill::row(to, [value], count);
    hipMemsetD16, hipMemsetD16Async(to: Ptr, value: u16, count: u64) =
        Fill::row(to, value.to_ne_bytes(), count);
    hipMemsetD32, hipMemsetD32Async(to: Ptr, value: u32, count: u64) =
        Fill::row(to, value.to_ne_bytes(), count);
    hipMemset2D, hipMemset2DAsync(to: Ptr, pitch: u64, value: i32, width: u64, height: u64) =
        Fill::row(to, [value as u8], width).rows(height, pitch);
    hipMemsetD2D8, hipMemsetD2D8Async(to: Ptr, pitch: u64, value: u8, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemsetD2D16, hipMemsetD2D16Async(to: Ptr, pitch: u64, value: u16, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemsetD2D32, hipMemsetD2D32Async(to: Ptr, pitch: u64, value: u32, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemset3D, hipMemset3DAsync(to: Pitched, value: i32, size: Size3) =
        Fill::row(to.ptr, [value as u8], size.0[0])
            .rows(size.0[1], to.pitch)
            .layers(size.0[2], to.height);
}

struct Fill {
    to: Region,
    pattern: [u8; 4],
}

impl Fill {
    fn row<const N: usize>(to: Ptr, element: [u8; N], count: u64) -> Self {
        let to = Region::linear(to.addr().unwrap_or_default(), count.saturating_mul(N as u64));
        Self { to, pattern: std::array::from_fn(|at| element[at % N]) }
    }

    fn rows(self, height: u64, row_pitch: u64) -> Self {
        Self { to: Region { height, row_pitch, ..self.to }, ..self }
    }

    fn layers(self, depth: u64, rows: u64) -> Self {
        let rows = if rows == 0 { self.to.height } else { rows };
        let layer_pitch = self.to.row_pitch.saturating_mul(rows);
        Self { to: Region { depth, layer_pitch, ..self.to }, ..self }
    }

    fn run(self, stream: Option<Handle>) -> Status {
        api(|rt| {
            // AMD's runtime does not wait for a fill from the start of GPU memory.
            let start = rt.process.locate(self.to.addr);
            let eager = start.is_some_and(|place| place.offset == 0 && rt.is_plain(&place));
            let until = if eager || stream.is_some() { Until::Enqueued } else { Until::Done };
            let stream = rt.stream(stream.unwrap_or_default())?;
            Ok(rt.process.fill(stream, self.to, self.pattern, until)?)
        })
    }
}
