//! Carries TCP connections through a command's standard streams, to servers that cannot be dialled.
//!
//! The client's end listens on loopback for each of the command's *nodes*, and a node's end dials its
//! own server. All nodes may read all that the client writes, and their output may be merged.
//!
//! It holds no key, and passes bytes on as they come, so sizes and times are those of the schedule. Lines
//! that are not a `frame` are left to the caller.

mod frame;
mod peer;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::link::STEP_TIME;
use parking_lot::{Condvar, Mutex};

use self::frame::{Channel, DATA_BYTES, Kind};
use crate::cores::become_carrier;
use crate::spawn;

/// The most connections at once. One more is closed.
const CONNECTIONS: usize = 2048;
/// A longer line is taken as several.
const LINE_BYTES: u64 = 64 << 10;
/// The most that is read at once, so that the packet of one tick is passed on whole.
const READ_BYTES: usize = 256 << 10;
/// How long connections have to pass on their last bytes.
const CLOSE_TIME: Duration = Duration::from_secs(2);
/// After an error that would otherwise come again at once.
const PAUSE: Duration = Duration::from_millis(100);

/// One end of a tunnel.
pub struct Tunnel {
    /// `None` once it is closed.
    output: Mutex<Option<File>>,
    state: Mutex<State>,
    forwarded: Condvar,
}

#[derive(Default)]
struct State {
    /// Those on which the other end may still send.
    connections: HashMap<Channel, Arc<TcpStream>>,
    /// The number of those on which this end may.
    forwarding: usize,
    listeners: Vec<TcpListener>,
    /// On a node, its number and its server.
    server: Option<(u8, SocketAddr)>,
    next_number: u16,
}

impl Tunnel {
    /// It carries nothing until [`read`](Self::read) is given the stream that comes back.
    pub fn new(output: OwnedFd) -> Arc<Self> {
        let output = Mutex::new(Some(output.into()));
        Arc::new(Self { output, state: Mutex::default(), forwarded: Condvar::new() })
    }

    /// Writes the caller's own bytes. Once there are connections, they must be whole lines.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.output.lock().as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(bytes)
    }

    /// On the client, makes an address that leads to a node's server, for this process alone.
    pub fn listen(self: &Arc<Self>, node: u8) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        self.state.lock().listeners.push(listener.try_clone()?);
        let tunnel = Arc::clone(self);
        spawn("tunnel", move || {
            loop {
                match listener.accept() {
                    Ok((socket, _)) if peer::is_ours(&socket) => {
                        let channel = tunnel.state.lock().free_channel(node);
                        let _ = tunnel.join(channel, socket, Some(Kind::Open));
                    }
                    Ok(_) => {}
                    // It has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(PAUSE),
                }
            }
        })?;
        Ok(address)
    }

    /// On a node, has connections for its number go to a server.
    pub fn serve(&self, node: u8, server: SocketAddr) {
        self.state.lock().server = Some((node, server));
    }

    /// Reads the other end's stream to its end, on a thread that is for nothing else. `on_text` gets each
    /// line that is not a frame. Afterwards all connections are at their end, and new ones are refused.
    pub fn read(self: &Arc<Self>, input: impl Read, mut on_text: impl FnMut(&[u8])) {
        become_carrier();
        let mut input = BufReader::with_capacity(READ_BYTES, input);
        let mut line = Vec::new();
        let mut room = [0; _];
        // What has come together is written together.
        let mut held = (Channel { node: 0, number: 0 }, Vec::new());
        while let Ok(1..) = (&mut input).take(LINE_BYTES).read_until(b'\n', &mut line) {
            let whole = line.strip_suffix(b"\n").unwrap_or(&line);
            let frame = frame::decode(whole, &mut room);
            if !matches!(frame, Some((channel, Kind::Data, _)) if channel == held.0) {
                self.deliver(&mut held);
            }
            match frame {
                None => on_text(whole),
                Some((channel, Kind::Open, _)) => self.open(channel),
                Some((channel, Kind::Data, data)) => {
                    held.0 = channel;
                    held.1.extend(data);
                }
                Some((channel, Kind::Close, _)) => self.end(channel, Shutdown::Write),
            }
            if !input.buffer().contains(&b'\n') {
                self.deliver(&mut held);
            }
            line.clear();
        }
        let mut state = self.state.lock();
        for listener in state.listeners.drain(..) {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
        state.connections.drain().for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Write));
    }

    /// Closes the output, once connections that are ending have ended. It does not wait for long.
    pub fn close(&self) {
        let is_busy = |state: &mut State| state.forwarding > 0;
        self.forwarded.wait_while_for(&mut self.state.lock(), is_busy, CLOSE_TIME);
        let _ = self.output.try_lock_for(CLOSE_TIME).map(|mut output| output.take());
    }

    fn open(self: &Arc<Self>, channel: Channel) {
        let server = self.state.lock().server.filter(|&(node, _)| node == channel.node);
        let Some((_, server)) = server else { return };
        let socket = TcpStream::connect_timeout(&server, STEP_TIME);
        if socket.and_then(|socket| self.join(channel, socket, None)).is_err() {
            let _ = self.send(channel, Kind::Close);
        }
    }

    /// Starts to carry a connection.
    fn join(
        self: &Arc<Self>,
        channel: Channel,
        socket: TcpStream,
        first: Option<Kind>,
    ) -> io::Result<()> {
        socket.set_nodelay(true)?;
        // One that is not read holds up all the others.
        socket.set_write_timeout(Some(STEP_TIME))?;
        let socket = Arc::new(socket);
        let mut state = self.state.lock();
        if state.connections.len().max(state.forwarding) >= CONNECTIONS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let tunnel = Arc::clone(self);
        let reading = Arc::clone(&socket);
        spawn("tunnel", move || {
            become_carrier();
            let opened = first.map_or(Ok(()), |kind| tunnel.send(channel, kind));
            if opened.and_then(|()| tunnel.forward(channel, &reading)).is_err() {
                tunnel.end(channel, Shutdown::Both);
            }
            tunnel.state.lock().forwarding -= 1;
            tunnel.forwarded.notify_all();
        })?;
        state.forwarding += 1;
        state.connections.insert(channel, socket);
        Ok(())
    }

    fn forward(&self, channel: Channel, mut socket: &TcpStream) -> io::Result<()> {
        let mut bytes = vec![0; READ_BYTES];
        let mut lines = Vec::new();
        loop {
            let len = match socket.read(&mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => return self.send(channel, Kind::Close),
                Ok(len) => len,
            };
            lines.clear();
            for data in bytes[..len].chunks(DATA_BYTES) {
                frame::encode(channel, Kind::Data, data, &mut lines);
            }
            self.write(&lines)?;
        }
    }

    fn send(&self, channel: Channel, kind: Kind) -> io::Result<()> {
        let mut line = Vec::new();
        frame::encode(channel, kind, &[], &mut line);
        self.write(&line)
    }

    fn deliver(&self, (channel, bytes): &mut (Channel, Vec<u8>)) {
        let socket = self.state.lock().connections.get(channel).cloned();
        if socket.is_some_and(|socket| (&*socket).write_all(bytes).is_err()) {
            self.end(*channel, Shutdown::Both);
        }
        bytes.clear();
    }

    fn end(&self, channel: Channel, how: Shutdown) {
        let _ = self.state.lock().connections.remove(&channel).map(|socket| socket.shutdown(how));
    }
}

impl State {
    fn free_channel(&mut self, node: u8) -> Channel {
        loop {
            let channel = Channel { node, number: self.next_number };
            self.next_number = self.next_number.wrapping_add(1);
            if !self.connections.contains_key(&channel) {
                return channel;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    /// Answers one connection with its own bytes and then a name.
    fn echo(name: u8) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            let (mut socket, _) = listener.accept()?;
            io::copy(&mut &socket, &mut &socket)?;
            socket.write_all(&[name])
        });
        address
    }

    #[test]
    fn each_node_gets_its_own_connections_although_all_share_the_streams() {
        let (mut up, to_nodes) = io::pipe().unwrap();
        let client = Tunnel::new(to_nodes.into());
        let (down, to_client) = io::pipe().unwrap();
        // As under `srun`, each reads all the input, and their output is merged line by line.
        let mut inputs = [0, 1].map(|node| {
            let (input, feed) = io::pipe().unwrap();
            let (lines, output) = io::pipe().unwrap();
            let tunnel = Tunnel::new(output.into());
            tunnel.serve(node, echo(node));
            tunnel.write(b"noise\n").unwrap();
            thread::spawn(move || {
                tunnel.read(input, |_| {});
                tunnel.close();
            });
            let mut merged = to_client.try_clone().unwrap();
            thread::spawn(move || {
                let mut lines = BufReader::new(lines).split(b'\n');
                lines.try_for_each(|line| merged.write_all(&[line?, vec![b'\n']].concat()))
            });
            feed
        });
        drop(to_client);
        thread::spawn(move || {
            let mut bytes = [0; 1000];
            while let Ok(len @ 1..) = up.read(&mut bytes) {
                inputs.iter_mut().for_each(|input| input.write_all(&bytes[..len]).unwrap());
            }
        });
        let addresses = [0, 1].map(|node| client.listen(node).unwrap());
        let (heard, text) = mpsc::channel();
        let reading = Arc::clone(&client);
        thread::spawn(move || reading.read(down, |line| heard.send(line.to_vec()).unwrap()));

        thread::scope(|scope| {
            for (node, address) in (0..).zip(addresses) {
                scope.spawn(move || {
                    let sent: Vec<_> = (0..300_000_u32).map(|at| (at % 251) as u8 ^ node).collect();
                    let socket = TcpStream::connect(address).unwrap();
                    let mut back = Vec::new();
                    thread::scope(|scope| {
                        scope.spawn(|| (&socket).read_to_end(&mut back).unwrap());
                        (&socket).write_all(&sent).unwrap();
                        socket.shutdown(Shutdown::Write).unwrap();
                    });
                    assert!(back == [sent, vec![node]].concat());
                });
            }
        });
        client.close();
        assert_eq!(Vec::from_iter(text), [b"noise"; 2]);
        let refused = TcpStream::connect(addresses[0]).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::ConnectionRefused);
    }
}
