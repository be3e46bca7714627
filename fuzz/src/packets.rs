//! A peer that has the keys sends one end of a path whatever it likes, and so does a stranger.
//!
//! Each packet goes through the receiver, and its acknowledgement on through the sender and the rate.

use std::time::Duration;

use evenbeat_core::device::{Direction, Key, MAC_BYTES, Nonce};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::Cipher;
use evenbeat_core::link::{LinkError, LinkState};
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::rate::{Governor, Rate, Rates};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::wire::{
    FRAME_BYTES, Feedback, Path, PathSecret, Receiver, Route, SendStep, Sender, Sink, Source,
    Transport,
};
use evenbeat_runtime::HostCipher;

use crate::script;
use crate::session::{self, RECORD};

/// A step's kind, in its low two bits. The rest is a number.
///
/// A packet's number is the drops in our own socket, and a tick's says how late it is.
const PACKET: u8 = 0;
const TICK: u8 = 1;
const TOGGLE_SINK: u8 = 2;
const RESUME: u8 = 3;

const CEILING: Rate = Rate::megabits(8);
const TRANSPORTS: [Transport; 4] =
    [Transport::Datagrams, Transport::SmallDatagrams, Transport::Tcp, Transport::Tcp];

/// One end of a path, whose cipher lets anyone seal.
struct End {
    params: SessionParams,
    route: Route,
    sender: Sender<Transparent>,
    receiver: Receiver<Transparent>,
    feedback: Feedback,
    link: LinkState,
    governor: Governor,
    source: Filler,
    sink: Checker,
    now: Duration,
}

/// Has a few short records, for whichever channels are asked.
struct Filler {
    path: Path,
    records: usize,
}

/// Demands that each record comes whole, in order and within its flow's size.
struct Checker {
    /// For each channel, the bytes of its record that have come and that must.
    bodies: Vec<Option<(usize, usize)>>,
    is_full: bool,
}

/// The first byte chooses the parameters, the end and the transport.
pub fn check(input: &[u8]) -> bool {
    let Some((&choice, script)) = input.split_first() else { return false };
    let mut end = End::new(choice);
    let path = Path::new(&end.params, 1, 0, end.sender.path().direction.opposite());
    let mut keyed = Receiver::<HostCipher>::new(path, &end.route, &secret()).unwrap();
    let mut verified = 0;
    for (kind, bytes) in script::steps(script) {
        let number = kind >> 2;
        match kind & 3 {
            PACKET => {
                let stranger = keyed.on_datagram(&mut bytes.to_vec(), &mut end.sink);
                assert!(matches!(stranger, Ok(None)), "a packet verified without its key");
                let Ok(is_verified) = end.receive(bytes, number.into()) else { return false };
                verified += usize::from(is_verified);
            }
            TICK if end.tick(Duration::from_millis(u64::from(number).pow(2))).is_none() => {
                return false;
            }
            TOGGLE_SINK => end.sink.is_full ^= true,
            RESUME => end.resume(TRANSPORTS[usize::from(number & 3)]),
            _ => {}
        }
    }
    verified > 0
}

/// What our own sender makes of content, of loss both ways, and of a link that breaks.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice: u8| {
        let mut end = End::new(choice);
        let mut peer = End::new(choice ^ 16);
        let mut seed = vec![choice];
        for round in 0..10 {
            if round == 9 {
                peer.link.break_off(LinkError::CutShort);
            }
            script::append(&mut seed, TICK | 1 << 2, &[]);
            let sent = end.tick(Duration::from_millis(1)).unwrap();
            for packet in sent.iter().filter(|_| round != 2) {
                peer.receive(packet, 0).unwrap();
            }
            for packet in peer.tick(Duration::from_millis(1)).unwrap().iter().filter(|_| round != 3)
            {
                script::append(&mut seed, PACKET, packet);
                end.receive(packet, 0).unwrap();
            }
        }
        seed
    };
    (0..96).filter(|choice| choice & 12 == 0 || choice & 15 == 15).map(seed).collect()
}

impl End {
    fn new(choice: u8) -> Self {
        let params = SessionParams { rates: Some(Rates::both(CEILING)), ..session::params(choice) };
        let sends = if choice & 16 == 0 { Direction::Up } else { Direction::Down };
        let route = route(&params, TRANSPORTS[usize::from(choice >> 5 & 3)]);
        let [outgoing, incoming] =
            [sends, sends.opposite()].map(|way| Path::new(&params, 1, 0, way));
        Self {
            source: Filler { path: outgoing.clone(), records: 0 },
            sink: Checker { bodies: vec![None; incoming.channels.len()], is_full: false },
            sender: Sender::new(outgoing, &route, &secret()).unwrap(),
            receiver: Receiver::new(incoming, &route, &secret()).unwrap(),
            feedback: Feedback::default(),
            link: LinkState::new(&params, sends),
            governor: Governor::new(0, params.length),
            now: Duration::ZERO,
            params,
            route,
        }
    }

    /// Says whether a packet verified. One on TCP comes without its length.
    fn receive(&mut self, packet: &[u8], dropped: u32) -> Result<bool, Failure> {
        let packet = &mut packet.to_vec();
        let arrival = if self.route.transport == Transport::Tcp {
            self.receiver.framed_len((packet.len() as u32).to_le_bytes())?;
            Some(self.receiver.on_framed(packet, &mut self.sink)?)
        } else {
            self.receiver.on_datagram(packet, &mut self.sink)?
        };
        let Some(arrival) = arrival else { return Ok(false) };
        self.receiver.publish(&arrival, (self.now, dropped), &mut self.feedback, &mut self.link);
        assert!(self.receiver.link_rate().is_some_and(|rate| rate <= CEILING));
        assert!(!arrival.failure.is_some_and(|why| why.to_string().contains(char::is_control)));
        if self.receiver.is_stalled() {
            self.receiver.retry(&mut self.sink)?;
        }
        Ok(true)
    }

    /// Lets time pass, and returns the packets of the next tick. There is none after a fault.
    fn tick(&mut self, time: Duration) -> Option<Vec<Vec<u8>>> {
        self.now += time;
        self.sender.on_feedback(&mut self.feedback);
        let SendStep::Send(times) = self.sender.poll(self.now, self.link.horizon()).ok()? else {
            return Some(Vec::new());
        };
        self.now = self.now.max(times.due);
        self.sender.consult(self.now, &mut self.feedback, &mut self.link, &mut self.governor);
        self.source.records = 4;
        self.sender.seal(&mut self.source);
        self.sender.on_sent(self.now);
        assert!((Rate::LEAST..=CEILING).contains(&self.sender.status().link_rate));
        let burst = self.sender.burst();
        Some(match self.route.transport.datagram_bytes() {
            Some(size) => {
                assert!(burst.datagrams.len() == size, "a peer has changed what a tick sends");
                vec![burst.datagrams.to_vec()]
            }
            None => burst.framed.get(FRAME_BYTES..).into_iter().map(<[u8]>::to_vec).collect(),
        })
    }

    fn resume(&mut self, transport: Transport) {
        self.route = route(&self.params, transport);
        self.sender.resume(&self.route, &secret(), self.now);
        self.receiver.resume(&self.route, &secret());
        self.feedback = Feedback::default();
    }
}

impl Source for Filler {
    fn begin(&mut self, channel: usize) -> Header {
        let Some(left) = self.records.checked_sub(1) else { return Header::default() };
        self.records = left;
        let (_, flow) = self.path.channels[channel];
        let used = if flow.connection == Connection::Commands { 20 } else { 300 };
        let gpu_counter = flow.reaches_gpu().then_some(1);
        Header { used, gpu_counter, sealed: gpu_counter.map_or(0, |_| used), ..Header::default() }
    }

    fn read(&mut self, _: usize, _: usize, into: &mut [u8]) {
        into.fill(7);
    }

    fn end(&mut self, _: usize) {}
}

impl Sink for Checker {
    fn begin(&mut self, channel: usize, header: &Header) -> bool {
        assert!(self.bodies[channel].is_none() && header.body_bytes() <= RECORD + MAC_BYTES);
        let mut head = [0; HEAD_BYTES];
        header.write(&mut head);
        assert_eq!(Header::read(&head, RECORD).as_ref(), Ok(header));
        self.bodies[channel] = (!self.is_full).then_some((0, header.body_bytes()));
        !self.is_full
    }

    fn write(&mut self, channel: usize, offset: usize, bytes: &[u8]) {
        let (written, len) = self.bodies[channel].as_mut().unwrap();
        assert!(offset == *written && offset + bytes.len() <= *len);
        *written += bytes.len();
    }

    fn end(&mut self, channel: usize, header: &Header) {
        assert_eq!(self.bodies[channel].take(), Some((header.body_bytes(), header.body_bytes())));
    }
}

fn route(params: &SessionParams, transport: Transport) -> Route {
    Route::unlimited(params, if params.mode.pads_wire() { transport } else { Transport::Tcp })
}

fn secret() -> PathSecret {
    PathSecret(Box::new(Key([0; 32])))
}

/// Encrypts and masks nothing, and takes any MAC that starts with a zero. So a fuzzer has the keys.
struct Transparent;

impl Cipher for Transparent {
    fn derive(secret: &Key, _: &[u8]) -> Key {
        secret.clone()
    }

    fn new(_: &Key) -> Self {
        Self
    }

    fn seal(&self, _: Nonce, _: &[u8], _: &mut [u8]) -> [u8; MAC_BYTES] {
        [0; MAC_BYTES]
    }

    fn open(&self, _: Nonce, _: &[u8], _: &mut [u8], mac: &[u8; MAC_BYTES]) -> bool {
        mac[0] == 0
    }
}
