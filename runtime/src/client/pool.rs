//! The buffers that one connection's records arrive in. Their content is lent on, not copied.
//!
//! Every record takes the next buffer in turn, cover too. A buffer that was used again at once would
//! be in the cache, and the kernel acknowledges a record when it has been read.

use std::sync::Arc;

use evenbeat_core::bulk::{Bulk, Slab};

pub(super) struct Pool<Buffer> {
    buffers: Vec<Arc<Buffer>>,
    current: usize,
    copies: Slab,
}

impl<Buffer: AsRef<[u8]> + AsMut<[u8]> + Send + Sync + 'static> Pool<Buffer> {
    /// It needs at least one.
    pub(super) fn new(buffers: impl IntoIterator<Item = Buffer>) -> Self {
        let buffers = buffers.into_iter().map(Arc::new).collect();
        Self { buffers, current: 0, copies: Slab::default() }
    }

    /// The buffer to fill next.
    pub(super) fn room(&mut self) -> &mut [u8] {
        Arc::get_mut(&mut self.buffers[self.current]).expect("this one is not lent").as_mut()
    }

    /// Gives out the `len` bytes of that buffer from `start`. They are a copy only if no other
    /// buffer is free.
    pub(super) fn lend(&mut self, start: usize, len: usize) -> Bulk {
        let full = self.current;
        let range = start..start + len;
        let mut others = (full + 1..self.buffers.len()).chain(0..full);
        let Some(next) = others.find(|&at| Arc::get_mut(&mut self.buffers[at]).is_some()) else {
            return self.copies.copy(&(*self.buffers[full]).as_ref()[range]).into();
        };
        self.current = next;
        Bulk::lent(self.buffers[full].clone(), range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = Slab::SMALL + 1;

    #[test]
    fn cover_and_content_of_any_size_take_the_same_buffers_and_no_copy() {
        let turns = |lens: [usize; 7]| {
            let mut pool = Pool::new([(); 3].map(|()| vec![0; LEN]));
            lens.map(|len| {
                let turn = pool.current;
                let place = pool.room().as_ptr();
                assert_eq!(pool.lend(0, len).as_ptr(), place);
                turn
            })
        };
        for lens in [[0; 7], [LEN; 7], [0, LEN, 9, 0, 0, LEN, 9]] {
            assert_eq!(turns(lens), [0, 1, 2, 0, 1, 2, 0]);
        }
    }

    #[test]
    fn a_buffer_is_used_again_only_once_it_is_back() {
        let mut pool = Pool::new([(); 3].map(|()| vec![0; LEN]));
        let mut receive = |byte| {
            let place = pool.room().as_ptr();
            pool.room().fill(byte);
            let content = pool.lend(0, LEN);
            (content.as_ptr() == place, content)
        };
        let [first, second, third] = [1, 2, 3].map(&mut receive);
        assert_eq!([first.0, second.0, third.0], [true, true, false]);
        drop(second);
        let [fourth, fifth] = [4, 5].map(&mut receive);
        assert_eq!([fourth.0, fifth.0], [true, false]);
        assert_eq!([first, third, fourth, fifth].map(|it| it.1[8]), [1, 3, 4, 5]);
    }
}
