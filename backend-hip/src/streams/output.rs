//! Turns what HIP prints for a kernel, on this process's own streams, into a console.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;

use evenbeat_core::console::{self, Kind, RESERVED, Words};
use evenbeat_core::limits::PRINT_BYTES;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

pub struct Output {
    /// Each with how many of its bytes have places.
    pipes: [(Kind, PipeReader, usize); 2],
    /// The pipe and the length of each message that has its places, and waits for room in the ring. A
    /// full pipe holds the kernel up.
    placed: VecDeque<(usize, usize)>,
    placed_words: u64,
    ring: Vec<u64>,
}

impl Output {
    /// Takes over the process's stdout and stderr.
    pub fn capture() -> io::Result<Self> {
        let capture = |kind, fd| {
            let (reader, writer) = io::pipe()?;
            // SAFETY: the call takes only descriptors, of which the first is open.
            let failed = unsafe { libc::dup2(writer.as_raw_fd(), fd) } < 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok((kind, reader, 0)) }
        };
        let pipes = [capture(Kind::Output, 1)?, capture(Kind::Error, 2)?];
        // HIP answers a kernel once it has printed, and the text must be in the pipe by then.
        // SAFETY: the C library has set the stream up, and takes no buffer for this mode.
        unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0) };
        let ring = vec![0; console::BYTES as usize / 8];
        Ok(Self { pipes, placed: VecDeque::new(), placed_words: 0, ring })
    }

    /// Gives places to all that has been printed, and moves it to the ring as far as there is room.
    pub fn catch_up(&mut self) {
        for (index, (_, pipe, placed)) in self.pipes.iter_mut().enumerate() {
            let mut held: libc::c_int = 0;
            // SAFETY: the request writes one integer.
            unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut held) };
            let len = (held as usize).saturating_sub(*placed).min(PRINT_BYTES - 1);
            if len > 0 {
                *placed += len;
                self.placed.push_back((index, len));
                self.placed_words += console::words_for(len);
            }
        }
        while let Some((index, len)) =
            self.placed.pop_front_if(|(_, len)| console::has_room(&mut self.ring, *len))
        {
            let (kind, pipe, placed) = &mut self.pipes[index];
            let mut text = vec![0; len];
            // The bytes are there, and nobody else reads.
            let _ = pipe.read_exact(&mut text);
            console::append(&mut self.ring, *kind, &text);
            *placed -= len;
            self.placed_words -= console::words_for(len);
        }
    }
}

impl Words for Output {
    fn load(&mut self, index: u64) -> u64 {
        self.ring[index as usize] + if index == RESERVED { self.placed_words } else { 0 }
    }

    fn store(&mut self, index: u64, word: u64) {
        self.ring[index as usize] = word;
    }
}
