//! These are apart from `receive_pool.rs`, since `tests/loom` compiles that on other primitives.

use evenbeat_core::bulk::Slab;
use evenbeat_ipc::BufferPool;

use super::receive_pool::ReceivePool;

const LEN: usize = Slab::SMALL + 1;

#[test]
fn a_buffer_takes_only_large_content_and_is_used_again_only_once_it_is_back() {
    let (shared, _, buffers) = BufferPool::outgoing(&[LEN; 2]).unwrap();
    let mut pool = ReceivePool::new(buffers);
    assert_eq!(shared.offset_of(&pool.copy(&[9; LEN - 1])), None);
    let [first, second, third] = [1, 2, 3].map(|byte| pool.copy(&[byte; LEN]));
    let places = [&first, &second, &third].map(|it| shared.offset_of(it));
    assert!(places[0].is_some() && places[1] > places[0] && places[2].is_none());
    drop(second);
    let fourth = pool.copy(&[4; LEN]);
    assert_eq!(shared.offset_of(&fourth), places[1]);
    assert_eq!([first, third, fourth].map(|it| it[8]), [1, 3, 4]);
}
