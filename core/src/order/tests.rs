//! The waits that streams and events are turned into.

use super::*;

/// Enqueues one operation, and gives its point and the waits that went before it.
fn work(order: &mut Order, id: StreamId) -> Result<(Point, Vec<Point>), OrderError> {
    let mut waits = Vec::new();
    order.admit(id, &mut |request| match request {
        Request::Enqueue(stream, Op::Wait(point)) if stream == id => waits.push(point),
        other => panic!("{other:?} is no wait"),
    })?;
    Ok((order.append(id, Op::Call, &mut drop), waits))
}

fn with_streams<const N: usize>(kinds: [StreamKind; N]) -> (Order, [StreamId; N]) {
    let mut order = Order::default();
    let streams = kinds.map(|kind| order.create_stream(GpuId(0), kind).unwrap());
    (order, streams)
}

#[test]
fn only_blocking_streams_take_turns_with_the_null_stream() {
    use StreamKind::*;
    let (mut order, [a, b, free]) = with_streams([Blocking, Blocking, NonBlocking]);
    let (in_a, _) = work(&mut order, a).unwrap();
    let (in_b, waits) = work(&mut order, b).unwrap();
    assert_eq!(waits, []);
    work(&mut order, free).unwrap();
    assert_eq!(work(&mut order, NULL_STREAM).unwrap().1, [in_a, in_b]);
    let (in_null, waits) = work(&mut order, NULL_STREAM).unwrap();
    assert_eq!(waits, [], "it has waited already");
    assert_eq!(work(&mut order, a).unwrap().1, [in_null]);
    assert_eq!(work(&mut order, a).unwrap().1, []);
    assert_eq!(work(&mut order, free).unwrap().1, []);
    order.settle(in_null, &mut drop);
    assert_eq!(work(&mut order, b).unwrap().1, [], "the null stream is idle");
    assert_eq!(order.frontier(NULL_STREAM).unwrap().len(), 2);
    assert_eq!(order.whole_frontier().len(), 3);
}

#[test]
fn streams_take_turns_only_within_their_context() {
    let (mut order, [outside]) = with_streams([StreamKind::Blocking]);
    let null = order.create_context(GpuId(0)).unwrap();
    let [inside, free] = [StreamKind::Blocking, StreamKind::NonBlocking]
        .map(|kind| order.create_in(null, kind).unwrap());
    let ends = [outside, inside, free].map(|id| work(&mut order, id).unwrap().0);
    assert_eq!(work(&mut order, NULL_STREAM).unwrap().1, [ends[0]]);
    let (in_null, waits) = work(&mut order, null).unwrap();
    assert_eq!(waits, [ends[1]]);
    assert_eq!(order.context_frontier(null)[..], [in_null, ends[1], ends[2]]);
    assert_eq!(work(&mut order, inside).unwrap().1, [in_null]);

    order.destroy_stream(null, &mut drop).unwrap();
    order.settle(in_null, &mut drop);
    assert_eq!(order.create_in(null, StreamKind::Blocking), Err(OrderError::NoStream));
    assert_eq!(order.ahead(inside).unwrap().len(), 1, "it outlives its null stream");
}

#[test]
fn a_destroyed_stream_keeps_its_work() {
    let (mut order, [a]) = with_streams([StreamKind::Blocking]);
    let (point, _) = work(&mut order, a).unwrap();
    let mut sent = Vec::new();
    order.destroy_stream(a, &mut |request| sent.push(request)).unwrap();
    assert_eq!(sent, []);
    assert_eq!(work(&mut order, a), Err(OrderError::NoStream));
    assert_eq!(work(&mut order, NULL_STREAM).unwrap().1, [point]);
    order.settle(point, &mut |request| sent.push(request));
    assert_eq!(sent, [Request::DestroyStream(a)]);
    assert!(order.is_settled(point));
    assert_eq!(order.destroy_stream(NULL_STREAM, &mut drop), Err(OrderError::NoStream));
}

#[test]
fn an_event_takes_only_the_stamp_of_its_last_record() {
    let mut order = Order::default();
    let [timed, plain] = [true, false].map(|timed| order.create_event(timed).unwrap());
    for event in [timed, timed, plain] {
        order.record(event, NULL_STREAM, &mut drop).unwrap();
    }
    let at = |count| Point { stream: NULL_STREAM, count };
    assert_eq!(order.event(plain).unwrap().point, Some(at(2)), "it shares that stamp");
    work(&mut order, NULL_STREAM).unwrap();
    order.record(plain, NULL_STREAM, &mut drop).unwrap();
    assert_eq!(order.event(plain).unwrap().point, Some(at(4)));
    order.stamp(at(1), 10);
    assert_eq!(order.event(timed).unwrap().stamp, None);
    order.stamp(at(2), 20);
    assert_eq!(order.event(timed).unwrap().stamp, Some(20));
}

#[test]
fn every_stream_waits_for_a_promise() {
    let (mut order, [free]) = with_streams([StreamKind::NonBlocking]);
    let (first, _) = work(&mut order, NULL_STREAM).unwrap();
    let (second, _) = work(&mut order, NULL_STREAM).unwrap();
    assert!(!order.promise(second), "unfinished work is ahead of it");
    assert!(order.promise(first) && order.promise(second));
    assert!(order.looks_done(second) && !order.is_settled(second));
    let (other, waits) = work(&mut order, free).unwrap();
    assert_eq!(waits, [second]);
    assert_eq!(order.leaders(free), Ok(vec![]), "the program did not ask for that wait");
    assert!(!order.promise(other));
}

#[test]
fn one_wait_is_spared_for_uploads_with_nothing_else_ahead() {
    let (mut order, [free]) = with_streams([StreamKind::NonBlocking]);
    let upload = |order: &mut Order| {
        let (point, _) = work(order, NULL_STREAM).unwrap();
        order.offer(point);
        point
    };
    let [first, second] = [(); 2].map(|()| upload(&mut order));
    assert!(!order.looks_done(first), "nobody has waited yet");
    assert!(order.spare(&[second]) && !order.spare(&[second]));
    assert_eq!(work(&mut order, free).unwrap().1, [second]);
    let third = upload(&mut order);
    let (kernel, _) = work(&mut order, NULL_STREAM).unwrap();
    assert!(!order.spare(&[kernel]) && !order.spare(&[third, kernel]));
    let behind = upload(&mut order);
    assert!(!order.spare(&[behind]));
}

#[test]
fn operations_stop_at_their_limits() {
    let mut order = Order::default();
    let fill = |order: &mut Order| {
        let stream = order.create_stream(GpuId(0), StreamKind::NonBlocking).unwrap();
        (stream, std::iter::from_fn(|| work(order, stream).ok()).count() as u64)
    };
    let (first, taken) = fill(&mut order);
    assert_eq!(taken, STREAM_OPS);
    while order.unsettled < PROCESS_OPS {
        assert_eq!(fill(&mut order).1, STREAM_OPS);
    }
    assert_eq!(fill(&mut order).1, STREAM_OPS_ASSURED);
    assert_eq!(work(&mut order, first), Err(OrderError::Full));
    order.settle(Point { stream: first, count: 100 }, &mut drop);
    assert!(work(&mut order, first).is_ok());
}

#[test]
fn the_null_stream_can_wait_for_more_streams_than_it_holds_operations() {
    let mut order = Order::default();
    while let Ok(stream) = order.create_stream(GpuId(0), StreamKind::Blocking) {
        work(&mut order, stream).unwrap();
    }
    let mut waits = 0;
    assert_eq!(order.admit(NULL_STREAM, &mut |_| waits += 1), Err(OrderError::Full));
    for point in order.whole_frontier().into_iter().take(1 + waits) {
        order.settle(point, &mut drop);
    }
    assert_eq!(order.admit(NULL_STREAM, &mut |_| waits += 1), Ok(()));
    assert_eq!(waits, STREAMS - 1);
}

#[test]
fn events_stop_at_their_limit() {
    let mut order = Order::default();
    assert_eq!(std::iter::from_fn(|| order.create_event(false).ok()).count(), EVENTS);
    order.destroy_event(EventId(1)).unwrap();
    assert!(order.create_event(false).is_ok());
}
