use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::thread;

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::*;
use crate::mapping::page_size;

fn pair(count: usize, len: usize) -> (Producer, Consumer) {
    let file = ring(count, len).unwrap();
    (Producer::open(&file).unwrap(), Consumer::open(&file).unwrap())
}

fn try_push(producer: &mut Producer, len: usize) -> Result<bool, Closed> {
    let fits = producer.reserve(len, Some(Instant::now()))?.is_some();
    fits.then(|| producer.commit(len));
    Ok(fits)
}

#[test]
fn messages_of_every_size_wrap_round_whole_and_in_order() {
    let (mut producer, mut consumer) = pair(1, 3000);
    let message = |index: usize| (0..=index * 37 % 3000).map(move |at| (at + index) as u8);
    thread::spawn(move || {
        for bytes in (0..5000).map(|index| message(index).collect::<Vec<_>>()) {
            producer.reserve(3000, None).unwrap().unwrap().write_all(&bytes).unwrap();
            producer.commit(bytes.len());
        }
    });
    for index in 0..5000 {
        assert!(
            consumer.peek(None).unwrap().unwrap().to_vec().into_iter().eq(message(index)),
            "{index}"
        );
        consumer.pop();
    }
    assert_eq!(consumer.peek(None).map(drop), Err(Closed));
}

#[test]
fn it_holds_what_was_asked_and_no_more() {
    let len = page_size() - FRAME;
    let (mut producer, mut consumer) = pair(3, len);
    assert!(consumer.peek(Some(Instant::now())).unwrap().is_none());
    assert_eq!(
        [len, len, len, 1].map(|len| try_push(&mut producer, len)),
        [true, true, true, false].map(Ok)
    );
    assert!(consumer.peek(None).is_ok());
    consumer.pop();
    assert_eq!(try_push(&mut producer, len), Ok(true));
    assert_eq!(try_push(&mut producer, 4 * len), Err(Closed));
}

#[test]
fn a_message_that_is_passed_counts_as_read_only_once_released() {
    let (mut producer, mut consumer) = pair(3, 100);
    let ends =
        [10, 20].map(|len| try_push(&mut producer, len).map(|_| producer.position()).unwrap());
    let read = || ends.map(|end| producer.is_read(end, Some(Instant::now())).unwrap());
    assert_eq!(consumer.peek(None).unwrap().unwrap().len(), 10);
    consumer.pass();
    assert_eq!(read(), [false, false]);
    assert_eq!(consumer.peek(None).unwrap().unwrap().len(), 20);
    consumer.release();
    assert_eq!(read(), [true, false]);
}

#[test]
fn closing_wakes_a_producer_that_waits_for_room() {
    let (mut producer, consumer) = pair(1, 100);
    while try_push(&mut producer, 100) == Ok(true) {}
    let waiting = thread::spawn(move || producer.reserve(100, None).map(drop));
    drop(consumer);
    assert_eq!(waiting.join().unwrap(), Err(Closed));
}

#[test]
fn a_scribbled_counter_closes_the_ring() {
    for written in [1, FRAME as u64, u64::MAX] {
        let (mut producer, mut consumer) = pair(1, 100);
        try_push(&mut producer, 100).unwrap();
        producer.shared.counters().written.0.store(written, Ordering::Release);
        assert_eq!(consumer.peek(None).map(drop), Err(Closed), "{written}");
    }
}

#[test]
fn a_producer_does_not_wait_for_a_consumer_that_cannot_be_where_it_says() {
    let (mut producer, _consumer) = pair(1, 100);
    producer.shared.counters().read.0.store(FRAME as u64, Ordering::Release);
    assert_eq!(producer.reserve(1, None).map(drop), Err(Closed));
}

#[test]
fn each_end_opens_once_and_a_second_try_harms_nothing() {
    let file = ring(1, 100).unwrap();
    let mut producer = Producer::open(&file).unwrap();
    let _consumer = Consumer::open(&file).unwrap();
    assert_eq!(Producer::open(&file).err().unwrap().kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(Consumer::open(&file).err().unwrap().kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(try_push(&mut producer, 1), Ok(true));
}

#[test]
fn a_file_that_could_shrink_is_refused() {
    let file = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, 2 * page_size() as u64).unwrap();
    assert_eq!(Consumer::open(file).err().unwrap().kind(), io::ErrorKind::InvalidData);
}

/// The words of a ring's counters, or of its data, as another process could reach them.
fn words(memory: *mut u8, len: usize) -> &'static [AtomicU32] {
    // SAFETY: each caller keeps the mapping while it uses them, and any bytes are valid atomics.
    unsafe { std::slice::from_raw_parts(memory.cast(), len / size_of::<AtomicU32>()) }
}

/// As when a program wipes the ring's memory and dies.
#[test]
fn closing_wakes_a_consumer_whose_futex_word_was_cleared() {
    let (_producer, mut consumer) = pair(1, 100);
    let closer = consumer.closer();
    let counters = words(closer.mapping().counters(), size_of::<Counters>());
    let futex = &counters[std::mem::offset_of!(Counters, messages) / size_of::<AtomicU32>()];
    let waiting = thread::spawn(move || consumer.peek(None).map(drop));
    while futex.load(Ordering::SeqCst) == 0 {
        thread::yield_now();
    }
    thread::sleep(std::time::Duration::from_millis(20));
    futex.store(0, Ordering::SeqCst);
    closer.close();
    assert_eq!(waiting.join().unwrap(), Err(Closed));
}

#[test]
fn the_other_process_cannot_undo_a_close() {
    let (mut producer, _consumer) = pair(1, 100);
    producer.closer().close();
    producer.shared.counters().closed.store(0, Ordering::SeqCst);
    assert_eq!(try_push(&mut producer, 1), Err(Closed));
}

/// Both ends wait without a deadline, so a lost wake-up would hang the test.
#[test]
fn scribbling_over_a_busy_ring_sends_no_end_out_of_bounds_or_to_sleep_for_good() {
    for seed in 0..200 {
        println!("seed {seed}");
        let file = ring(4, 500).unwrap();
        let mut producer = Producer::open(&file).unwrap();
        let mut consumer = Consumer::open(&file).unwrap();
        let closers = [producer.closer(), consumer.closer()];
        let other = Mapping::map(file.as_fd()).unwrap();
        let capacity = other.capacity();
        let counters = words(other.counters(), size_of::<Counters>());
        let data = words(other.data(0, capacity).as_ptr().cast(), capacity);
        let is_busy = &AtomicBool::new(false);
        let check = |view: SharedBytes<'_>, end: &Closer| {
            let offset = view.as_raw().addr().get() - end.mapping().data(0, 0).addr().get();
            assert!(offset < capacity && view.len() <= capacity - FRAME, "seed {seed}");
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                for len in (1..500).cycle().step_by(37) {
                    let Ok(Some(mut room)) = producer.reserve(len, None) else { break };
                    check(room.as_shared(), &closers[0]);
                    room.copy_from(&[7; 500][..len]);
                    producer.commit(len);
                    let _ = producer.is_read(producer.position(), Some(Instant::now()));
                }
            });
            scope.spawn(|| {
                while let Ok(Some(message)) = consumer.peek(None) {
                    check(message, &closers[1]);
                    assert!(!message.to_vec().is_empty(), "seed {seed}");
                    consumer.pop();
                    is_busy.store(true, Ordering::Relaxed);
                }
            });
            while !is_busy.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            for _ in 0..300 {
                let targets = if rng.next_u32() % 2 == 0 { counters } else { data };
                let word = &targets[rng.next_u32() as usize % targets.len()];
                // Values near the right one get past more checks than random ones.
                let near = word.load(Ordering::Relaxed).wrapping_add(rng.next_u32() % 65 * 16);
                let values = [0, 1, u32::MAX, rng.next_u32(), near, near.wrapping_sub(1024)];
                word.store(values[rng.next_u32() as usize % values.len()], Ordering::Relaxed);
                if rng.next_u32() % 64 == 0 {
                    thread::yield_now();
                }
            }
            // This is what each process does once the other has gone.
            closers.iter().for_each(Closer::close);
        });
    }
}
