//! A relay on loopback whose network a test can spoil. It carries no UDP, so sessions go over TCP.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Weather {
    #[default]
    Fair,
    /// Bytes wait.
    Stalled,
    /// Bytes vanish, and so do those that follow them on their connection. Nothing closes.
    Lossy,
    /// A connection is closed as soon as it is made.
    Down,
    /// Bytes go in ragged pieces, and now and then wait for up to 40 ms.
    Jittery,
    /// Each connection carries at most this many bytes a second each way.
    Narrow(u32),
}

pub struct Network {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    weather: Weather,
    sockets: Vec<TcpStream>,
    /// For each flow, the sizes of its TLS records.
    handshakes: Vec<Vec<usize>>,
    closed: bool,
}

impl Network {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = server.to_owned();
        let network =
            Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let shared = Arc::clone(&network.state);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                let server = (state.weather != Weather::Down).then(|| TcpStream::connect(&server));
                if state.closed {
                    return;
                }
                let Some(Ok(server)) = server else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let [from, to] = [from, to].map(|socket| socket.try_clone().unwrap());
                    let shared = Arc::clone(&shared);
                    let flow = state.handshakes.len();
                    state.handshakes.push(Vec::new());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || pass(&shared, flow, &from, &to));
                }
                state.sockets.extend([client, server]);
            }
        });
        network
    }

    pub fn set(&self, weather: Weather) {
        self.state.lock().unwrap().weather = weather;
    }

    /// Has this weather for a time, and then fair weather.
    pub fn suffer(&self, weather: Weather, time: Duration) {
        self.set(weather);
        sleep(time);
        self.set(Weather::Fair);
    }

    /// Closes every connection.
    pub fn cut(&self) {
        for socket in self.state.lock().unwrap().sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// For each flow so far, the sizes of its TLS records.
    pub fn handshakes(&self) -> Vec<Vec<usize>> {
        self.state.lock().unwrap().handshakes.clone()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.set(Weather::Down);
        self.cut();
        self.state.lock().unwrap().closed = true;
        let _ = TcpStream::connect(&self.address);
    }
}

fn pass(
    state: &Mutex<State>,
    flow: usize,
    mut from: &TcpStream,
    mut to: &TcpStream,
) -> io::Result<()> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(flow as u64);
    let mut lost = false;
    let mut buffer = vec![0; 16 << 10];
    let mut front = Vec::new();
    let mut free_at = Instant::now();
    let weather = || state.lock().unwrap().weather;
    loop {
        let most = match weather() {
            Weather::Jittery => 1 + rng.next_u32() as usize % buffer.len(),
            _ => buffer.len(),
        };
        let len = from.read(&mut buffer[..most]).unwrap_or(0);
        if front.len() < buffer.len() {
            front.extend(&buffer[..len]);
            state.lock().unwrap().handshakes[flow] = tls_records(&front);
        }
        while weather() == Weather::Stalled {
            sleep(Duration::from_millis(10));
        }
        match weather() {
            Weather::Lossy => lost = true,
            Weather::Jittery if rng.next_u32() % 16 == 0 => {
                sleep(Duration::from_millis(rng.next_u64() % 40))
            }
            Weather::Narrow(rate) => {
                free_at = free_at.max(Instant::now() - Duration::from_millis(50));
                free_at += Duration::from_secs(len as u64) / rate;
                sleep(free_at.saturating_duration_since(Instant::now()));
            }
            _ => {}
        }
        match (len, lost) {
            (0, true) => return Ok(()),
            (0, false) => return to.shutdown(Shutdown::Write),
            (_, true) => {}
            (_, false) => {
                to.write_all(&buffer[..len]).inspect_err(|_| _ = from.shutdown(Shutdown::Both))?
            }
        }
    }
}

/// Up to the first train, whose bytes are random and so all but never look like a header of TLS.
fn tls_records(mut bytes: &[u8]) -> Vec<usize> {
    let mut sizes = Vec::new();
    while let [20..=23, 3, 1 | 3, high, low, rest @ ..] = bytes {
        let size = *sizes.push_mut(u16::from_be_bytes([*high, *low]).into());
        bytes = rest.get(size..).unwrap_or_default();
    }
    sizes
}
