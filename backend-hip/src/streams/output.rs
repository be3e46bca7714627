//! Turns what HIP prints for a kernel, on this process's own streams, into a console.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;

use evenbeat_core::console::{self, Kind, RESERVED, UNCOUNTED, Words};

/// What a pipe holds, so one read empties it.
const PIPE_BYTES: usize = 64 << 10;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

pub struct Output {
    /// Each with what has been read from it, and waits for room in the ring.
    pipes: [(Kind, PipeReader, Vec<u8>); 2],
    ring: Vec<u64>,
    is_counted: bool,
}

impl Output {
    /// Takes over the process's stdout and stderr.
    pub fn capture() -> io::Result<Self> {
        let capture = |kind, fd| {
            let (reader, writer) = io::pipe()?;
            // SAFETY: the calls take only descriptors, of which the first two are open.
            let failed = unsafe {
                libc::fcntl(reader.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) < 0
                    || libc::fcntl(reader.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_BYTES) < 0
                    || libc::dup2(writer.as_raw_fd(), fd) < 0
            };
            if failed { Err(io::Error::last_os_error()) } else { Ok((kind, reader, Vec::new())) }
        };
        let pipes = [capture(Kind::Output, 1)?, capture(Kind::Error, 2)?];
        // HIP answers a kernel once it has printed, and the text must be in the pipe by then.
        // SAFETY: the C library has set the stream up, and takes no buffer for this mode.
        unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0) };
        Ok(Self { pipes, ring: vec![0; console::BYTES as usize / 8], is_counted: true })
    }

    /// Moves what has been printed to the ring, as far as there is room.
    pub fn catch_up(&mut self) {
        self.is_counted = true;
        for (kind, pipe, waiting) in &mut self.pipes {
            if waiting.is_empty() {
                let _ = pipe.take(PIPE_BYTES as u64).read_to_end(waiting);
            } else {
                self.is_counted = false;
            }
            if waiting.is_empty() || console::append(&mut self.ring, *kind, waiting).is_some() {
                waiting.clear();
            } else {
                self.is_counted = false;
            }
        }
    }
}

impl Words for Output {
    fn load(&mut self, index: u64) -> u64 {
        if index == RESERVED && !self.is_counted { UNCOUNTED } else { self.ring[index as usize] }
    }

    fn store(&mut self, index: u64, word: u64) {
        self.ring[index as usize] = word;
    }
}
