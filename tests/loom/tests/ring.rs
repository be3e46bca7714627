//! The ring in shared memory, and its notifiers.

use std::time::Instant;

use evenbeat_loom::{Closed, Consumer, Producer, assert_caught, ends, explore};
use loom::thread;

const LEN: usize = 16;

fn push(producer: &mut Producer, byte: u8, len: usize) -> Result<(), Closed> {
    producer.reserve(len, None)?.unwrap().copy_from(&vec![byte; len][..]);
    producer.commit(len);
    Ok(())
}

fn pop(consumer: &mut Consumer) -> Result<Vec<u8>, Closed> {
    let message = consumer.peek(None)?.unwrap().to_vec();
    consumer.pop();
    Ok(message)
}

/// The ring stays open, so each end is woken by the other's progress or not at all.
#[test]
fn a_slot_is_reused_only_once_it_has_been_read() {
    explore(3, || {
        let (mut producer, mut consumer) = ends(1, LEN);
        let writer = thread::spawn(move || {
            (1..=2).for_each(|byte| push(&mut producer, byte, LEN).unwrap());
            producer
        });
        (1..=2).for_each(|byte| assert_eq!(pop(&mut consumer), Ok(vec![byte; LEN])));
        writer.join().unwrap();
    });
}

#[test]
fn messages_wrap_round_and_all_are_read_before_the_close() {
    const LENS: [usize; 3] = [2 * LEN, 1, 2 * LEN];
    explore(2, || {
        let (mut producer, mut consumer) = ends(3, LEN);
        thread::spawn(move || LENS.map(|len| push(&mut producer, len as u8, len).unwrap()));
        for len in LENS {
            assert_eq!(pop(&mut consumer), Ok(vec![len as u8; len]));
        }
        assert_eq!(pop(&mut consumer), Err(Closed));
    });
}

/// As the worker and the wire's process use it.
#[test]
fn ends_that_never_wait_see_whole_messages_in_order() {
    explore(3, || {
        let (mut producer, mut consumer) = ends(1, LEN);
        let writer = thread::spawn(move || {
            let mut sent = 0;
            for _ in 0..2 {
                if let Some(mut room) = producer.reserve(LEN, Some(Instant::now())).unwrap() {
                    sent += 1;
                    room.copy_from(&[sent; LEN][..]);
                    producer.commit(LEN);
                }
            }
            sent
        });
        let early = consumer.peek(Some(Instant::now())).ok().flatten().map(|bytes| bytes.to_vec());
        consumer.pop();
        let sent = writer.join().unwrap();
        let got = early.into_iter().chain(std::iter::from_fn(|| pop(&mut consumer).ok()));
        assert!(got.eq((1..=sent).map(|byte| vec![byte; LEN])));
    });
}

#[test]
fn a_close_from_a_third_thread_wakes_either_end() {
    explore(3, || {
        let (mut producer, _consumer) = ends(1, LEN);
        push(&mut producer, 1, LEN).unwrap();
        let closer = producer.closer();
        thread::spawn(move || closer.close());
        assert_eq!(push(&mut producer, 2, LEN), Err(Closed));
    });
    explore(3, || {
        let (_producer, mut consumer) = ends(1, LEN);
        let closer = consumer.closer();
        thread::spawn(move || closer.close());
        assert_eq!(pop(&mut consumer), Err(Closed));
    });
}

#[test]
fn weaker_orders_are_caught() {
    let test = "a_slot_is_reused_only_once_it_has_been_read";
    assert_caught(test, "no fences", "deadlock");
    assert_caught(test, "relaxed stores", "Causality violation");
    let test = "ends_that_never_wait_see_whole_messages_in_order";
    assert_caught(test, "relaxed loads", "Causality violation");
}
