//! A relay between plain sockets on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::mpsc::{self, Receiver};

use super::socket::{Burst, Path};
use super::*;

const PATIENCE: Duration = Duration::from_secs(30);

/// A server's two sockets, and a relay to them.
struct Bench {
    listener: TcpListener,
    server: UdpSocket,
    relay: SocketAddr,
    seen: Receiver<Observation>,
}

impl Bench {
    fn new(listen: &str, delay: Duration) -> Self {
        Self::with(|server| Relay::bind(listen, vec![server], delay).unwrap())
    }

    fn with(bind: impl FnOnce(SocketAddr) -> Relay) -> Self {
        let (listener, server) = both_ports();
        let relay = bind(listener.local_addr().unwrap());
        let address = (Ipv4Addr::LOCALHOST, relay.address().unwrap().port()).into();
        let (observer, seen) = mpsc::channel();
        std::thread::spawn(move || relay.run(move |it| _ = observer.send(it)));
        Self { listener, server, relay: address, seen }
    }

    /// Sends a datagram up, and returns the address that the server had it from.
    fn up(&self, client: &UdpSocket, bytes: &[u8]) -> SocketAddr {
        client.send_to(bytes, self.relay).unwrap();
        let (got, from) = receive(&self.server);
        assert_eq!(got, bytes);
        from
    }

    fn carries_tcp(&self) {
        TcpStream::connect(self.relay).unwrap().write_all(b"hello").unwrap();
        let mut got = String::new();
        self.listener.accept().unwrap().0.read_to_string(&mut got).unwrap();
        assert_eq!(got, "hello");
    }

    /// What has been observed, as a trace's rows are.
    fn rows(&self) -> Vec<(u64, Direction, usize)> {
        let rows =
            |it: Observation| it.sizes().map(move |size| (it.connection, it.direction, size));
        self.seen.try_iter().flat_map(rows).collect()
    }
}

fn socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn both_ports() -> (TcpListener, UdpSocket) {
    let attempt = |_| {
        let socket = socket();
        Some((TcpListener::bind(socket.local_addr().unwrap()).ok()?, socket))
    };
    (0..PORT_ATTEMPTS).find_map(attempt).unwrap()
}

fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut room = vec![0; 1 << 16];
    let (len, from) = socket.recv_from(&mut room).unwrap();
    room.truncate(len);
    (room, from)
}

#[test]
fn each_client_gets_its_own_answers_and_the_next_number() {
    use Direction::{Down, Up};
    for delay in [Duration::ZERO, Duration::from_millis(2)] {
        let bench = Bench::new("127.0.0.1:0", delay);
        bench.carries_tcp();
        let clients = [socket(), socket()];
        let upstreams = [bench.up(&clients[0], &[1; 1232]), bench.up(&clients[1], &[])];
        assert_eq!(bench.up(&clients[0], &[2; 65_507]), upstreams[0]);
        for (index, answer) in [(1, &b"second"[..]), (0, b"first")] {
            // It comes first, and must not reach the client.
            socket().send_to(b"a stranger's", upstreams[index]).unwrap();
            bench.server.send_to(answer, upstreams[index]).unwrap();
            assert_eq!(receive(&clients[index]), (answer.into(), bench.relay));
        }
        let rows =
            [(0, Up, 5), (1, Up, 1232), (2, Up, 0), (1, Up, 65_507), (2, Down, 6), (1, Down, 5)];
        assert_eq!(bench.rows(), rows);
    }
}

#[test]
fn a_burst_is_passed_on_as_its_datagrams_in_order_and_not_early() {
    let delay = Duration::from_millis(40);
    let bench = Bench::new("127.0.0.1:0", delay);
    let (client, path) = Socket::connect(bench.relay).unwrap();
    let bytes: Vec<_> = (0..10 * 1232 + 40).map(|index| (index % 251) as u8).collect();
    let sent = Instant::now();
    (0..3).for_each(|_| client.send(path, Burst { bytes: &bytes, each: 1232, ecn: None }));
    let datagrams = || (0..3).flat_map(|_| bytes.chunks(1232));
    for datagram in datagrams() {
        assert_eq!(receive(&bench.server).0, datagram);
        assert!(sent.elapsed() >= delay);
    }
    assert!(bench.rows().into_iter().eq(datagrams().map(|it| (0, Direction::Up, it.len()))));

    let client = socket();
    let upstream = bench.up(&client, b"up");
    let sent = Instant::now();
    bench.server.send_to(b"down", upstream).unwrap();
    assert!(receive(&client).0 == b"down" && sent.elapsed() >= delay);
}

#[test]
fn an_answer_comes_from_the_address_that_the_client_used() {
    let has_ipv6 = UdpSocket::bind("[::1]:0").is_ok();
    for listen in ["0.0.0.0:0"].into_iter().chain(has_ipv6.then_some("[::]:0")) {
        let mut bench = Bench::new(listen, Duration::ZERO);
        let client = socket();
        // All of 127/8 is this machine's, and it would itself choose 127.0.0.1.
        for last in [2, 3] {
            bench.relay.set_ip([127, 0, 0, last].into());
            bench.server.send_to(b"down", bench.up(&client, b"up")).unwrap();
            assert_eq!(receive(&client).1, bench.relay, "{listen}");
        }
    }
}

#[test]
fn a_crowd_does_not_displace_a_client_that_was_answered() {
    let bench = Bench::new("127.0.0.1:0", Duration::ZERO);
    let client = socket();
    let upstream = bench.up(&client, b"up");
    bench.server.send_to(b"down", upstream).unwrap();
    receive(&client);

    // Each stranger has an address of its own, and sends until it has been let in.
    let deadline = Instant::now() + 2 * PATIENCE;
    let crowd = Socket::bind(([0; 4], 0).into()).unwrap();
    for number in 1..=FLOWS as u32 + 20 {
        let local = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + number);
        let path = Path { remote: bench.relay, local: Some(local.into()) };
        let is_in = |seen: Observation| seen.connection == u64::from(number);
        while !bench.seen.recv_timeout(Duration::from_millis(2)).is_ok_and(is_in) {
            crowd.send(path, Burst { bytes: b"?", each: 1, ecn: None });
            assert!(Instant::now() < deadline, "stranger {number} was never let in");
        }
    }
    bench.server.send_to(b"still there", upstream).unwrap();
    assert_eq!(receive(&client).0, b"still there");
}

#[test]
fn datagrams_go_to_the_address_that_a_connection_reached() {
    // It holds a port on which no connection is taken.
    let closed = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::STREAM,
        None,
    )
    .unwrap();
    rustix::net::bind(&closed, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let first = rustix::net::getsockname(&closed).unwrap().try_into().unwrap();
    let bench =
        Bench::with(|it| Relay::bind("127.0.0.1:0", vec![first, it], Duration::ZERO).unwrap());
    bench.carries_tcp();
    bench.up(&socket(), b"up");
}

#[test]
fn it_carries_tcp_alone_if_told_to() {
    let (listener, socket) = both_ports();
    let address = listener.local_addr().unwrap();
    drop((listener, socket));
    let bench = Bench::with(|to| Relay::bind_tcp_only(address, vec![to], Duration::ZERO).unwrap());
    bench.carries_tcp();
    UdpSocket::bind(address).expect("the relay has taken the port for UDP");
}

#[test]
fn it_carries_tcp_alone_if_its_port_is_taken_for_udp() {
    let (listener, taken) = both_ports();
    drop(listener);
    let bench = Bench::with(|server| {
        let relay = Relay::bind(taken.local_addr().unwrap(), vec![server], Duration::ZERO).unwrap();
        assert!(relay.datagrams.is_none());
        relay
    });
    bench.carries_tcp();
}
