//! The buffers that one connection's records arrive in. Their content is lent on, not copied.

use std::sync::Arc;

use evenbeat_core::bulk::{Bulk, Slab};

pub(super) struct Pool<Buffer> {
    /// The first that is free is used next, so that few are ever cold.
    buffers: Vec<Arc<Buffer>>,
    current: usize,
    small: Slab,
}

impl<Buffer: AsRef<[u8]> + AsMut<[u8]> + Send + Sync + 'static> Pool<Buffer> {
    /// It needs at least one.
    pub(super) fn new(buffers: impl IntoIterator<Item = Buffer>) -> Self {
        let buffers = buffers.into_iter().map(Arc::new).collect();
        Self { buffers, current: 0, small: Slab::default() }
    }

    /// The buffer to fill next.
    pub(super) fn room(&mut self) -> &mut [u8] {
        Arc::get_mut(&mut self.buffers[self.current]).expect("this one is not lent").as_mut()
    }

    /// Gives out the `len` bytes of that buffer from `start`. They are a copy if they are few, or
    /// if no other buffer is free.
    pub(super) fn lend(&mut self, start: usize, len: usize) -> Bulk {
        let (full, range) = (self.current, start..start + len);
        let is_spare = |(at, buffer): (usize, &mut _)| at != full && Arc::get_mut(buffer).is_some();
        let spare =
            (len > Slab::SMALL).then(|| self.buffers.iter_mut().enumerate().position(is_spare));
        let Some(Some(spare)) = spare else {
            return self.small.copy(&(*self.buffers[full]).as_ref()[range]).into();
        };
        self.current = spare;
        Bulk::lent(self.buffers[full].clone(), range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_it_is_back() {
        const LEN: usize = Slab::SMALL + 1;
        let mut pool = Pool::new([(); 3].map(|()| vec![0; LEN]));
        let mut receive = |byte, len| {
            let place = pool.room().as_ptr();
            pool.room().fill(byte);
            let content = pool.lend(0, len);
            (content.as_ptr() == place, content)
        };
        let [first, few, second, third] =
            [(1, LEN), (2, 9), (3, LEN), (4, LEN)].map(|(byte, len)| receive(byte, len));
        assert_eq!([first.0, few.0, second.0, third.0], [true, false, true, false]);
        drop(first);
        let [fourth, fifth] = [5, 6].map(|byte| receive(byte, LEN));
        assert_eq!([fourth.0, fifth.0], [true, false]);
        assert_eq!([few, second, third, fourth, fifth].map(|it| it.1[8]), [2, 3, 4, 5, 6]);
    }
}
