//! These are apart from `receive_pool.rs`, since `tests/loom` compiles that on other primitives.

use evenbeat_core::bulk::Slab;
use evenbeat_ipc::BufferPool;

use super::receive_pool::ReceivePool;

const LEN: usize = Slab::SMALL + 1;

fn three_buffers() -> ReceivePool {
    ReceivePool::new(BufferPool::outgoing(&[LEN; 3]).unwrap().2)
}

#[test]
fn cover_and_content_of_any_size_take_the_same_buffers_and_no_copy() {
    let turns = |lens: [usize; 7]| {
        let mut pool = three_buffers();
        let starts = lens.map(|len| {
            let start = pool.room().as_ptr();
            assert_eq!(pool.lend(0, len).as_ptr(), start);
            start
        });
        starts.map(|start| starts.iter().position(|&first| first == start).unwrap())
    };
    for lens in [[0; 7], [LEN; 7], [0, LEN, 9, 0, 0, LEN, 9]] {
        assert_eq!(turns(lens), [0, 1, 2, 0, 1, 2, 0]);
    }
}

#[test]
fn a_buffer_is_used_again_only_once_it_is_back() {
    let mut pool = three_buffers();
    let mut receive = |byte| {
        let start = pool.room().as_ptr();
        pool.room().fill(byte);
        let content = pool.lend(0, LEN);
        (content.as_ptr() == start, content)
    };
    let [first, second, third] = [1, 2, 3].map(&mut receive);
    assert_eq!([first.0, second.0, third.0], [true, true, false]);
    drop(second);
    let [fourth, fifth] = [4, 5].map(&mut receive);
    assert_eq!([fourth.0, fifth.0], [true, false]);
    assert_eq!([first, third, fourth, fifth].map(|it| it.1[8]), [1, 3, 4, 5]);
}
