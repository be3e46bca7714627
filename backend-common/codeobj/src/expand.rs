//! Expands compressed bytes as they are read, so that one part of them costs only its own memory.

use std::cell::RefCell;

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZError, MZFlush};
use zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer};

use crate::Error;
use crate::fields::Source;

/// What is read, and what is expanded, at a time.
const CHUNK_BYTES: u64 = 128 << 10;
/// Zstandard holds up to this power of two of what it has expanded. clang's bundles need 27.
const WINDOW_BITS: u32 = 28;

#[derive(Clone, Copy)]
pub(crate) enum Method {
    Zlib,
    Zstd,
}

/// What the `len` bytes of a source expand to, up to `expanded_len`. Reads must go forwards, once they
/// are past the first chunk.
pub(crate) fn expanded(
    method: Method,
    source: Source,
    len: u64,
    expanded_len: u64,
) -> Result<impl Fn(u64, &mut [u8]) -> Result<(), Error>, Error> {
    let expander = RefCell::new(Expander {
        decoder: Decoder::new(method)?,
        source,
        unread: 0..len,
        input: Vec::new(),
        taken: 0,
        output: Vec::new(),
        output_at: 0,
        expanded_len,
    });
    Ok(move |at, into: &mut [u8]| expander.borrow_mut().read(at, into))
}

struct Expander<'a> {
    decoder: Decoder,
    source: Source<'a>,
    unread: std::ops::Range<u64>,
    /// The latest chunk of the source, and how much of it the decoder has had.
    input: Vec<u8>,
    taken: usize,
    /// The latest chunk of the result, and where it lies in that.
    output: Vec<u8>,
    output_at: u64,
    expanded_len: u64,
}

enum Decoder {
    Zlib(Box<InflateState>),
    Zstd(DCtx<'static>),
}

impl Expander<'_> {
    fn read(&mut self, mut at: u64, mut into: &mut [u8]) -> Result<(), Error> {
        if at.saturating_add(into.len() as u64) > self.expanded_len {
            return Err(Error::truncated());
        }
        while !into.is_empty() {
            let skip = at.checked_sub(self.output_at);
            let skip =
                skip.ok_or_else(|| Error::malformed("an entry overlaps the list of them"))?;
            let ready = self.output.get(skip as usize..).unwrap_or_default();
            let len = ready.len().min(into.len());
            into[..len].copy_from_slice(&ready[..len]);
            into = &mut into[len..];
            at += len as u64;
            if len == 0 {
                self.next_chunk()?;
            }
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> Result<(), Error> {
        self.output_at += self.output.len() as u64;
        self.output.resize(CHUNK_BYTES.min(self.expanded_len - self.output_at) as usize, 0);
        let mut filled = 0;
        while filled < self.output.len() {
            if self.taken == self.input.len() {
                let len = CHUNK_BYTES.min(self.unread.end - self.unread.start);
                self.input.resize(len as usize, 0);
                self.taken = 0;
                (self.source)(self.unread.start, &mut self.input)?;
                self.unread.start += len;
            }
            let input = &self.input[self.taken..];
            let (taken, made) = self.decoder.step(input, &mut self.output[filled..])?;
            if (taken, made) == (0, 0) {
                return Err(Error::wrong_size());
            }
            self.taken += taken;
            filled += made;
        }
        Ok(())
    }
}

impl Decoder {
    fn new(method: Method) -> Result<Self, Error> {
        Ok(match method {
            Method::Zlib => Self::Zlib(InflateState::new_boxed(DataFormat::Zlib)),
            Method::Zstd => {
                let context = DCtx::try_create();
                let mut context = context.ok_or_else(|| Error::Unreadable("no memory".into()))?;
                let window = DParameter::WindowLogMax(WINDOW_BITS);
                context.set_parameter(window).map_err(crate::zstd::malformed)?;
                Self::Zstd(context)
            }
        })
    }

    /// Gives the bytes that it took and those that it made.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), Error> {
        match self {
            Self::Zlib(state) => {
                let step = inflate(state, input, output, MZFlush::None);
                match step.status {
                    Ok(_) | Err(MZError::Buf) => Ok((step.bytes_consumed, step.bytes_written)),
                    Err(_) => Err(Error::malformed("its compressed bytes are damaged")),
                }
            }
            Self::Zstd(context) => {
                let mut input = InBuffer::around(input);
                let mut output = OutBuffer::around(output);
                let step = context.decompress_stream(&mut output, &mut input);
                step.map(|_| (input.pos(), output.pos())).map_err(crate::zstd::malformed)
            }
        }
    }
}
