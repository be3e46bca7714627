//! The few fields of an IPv4 packet that the emulator reads and writes.

const TCP: u8 = 6;
const UDP: u8 = 17;
const ETHERNET_HEADER: usize = 14;
const IP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const TCP_HEADER: usize = 20;

/// Where in a UDP header each port is.
#[derive(Clone, Copy)]
pub enum Port {
    Source = 0,
    Destination = 2,
}

/// An IPv4 packet with no options.
#[derive(Clone)]
pub struct Packet(Vec<u8>);

impl Packet {
    /// Refuses all else, such as the kernel's own IPv6.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (bytes.len() > IP_HEADER && bytes[0] == 0x45).then(|| Self(bytes.to_vec()))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// As evenbeat counts rates.
    pub fn wire_bytes(&self) -> u64 {
        (ETHERNET_HEADER + self.0.len()) as u64
    }

    /// Fragments count.
    pub fn is_udp(&self) -> bool {
        self.0[9] == UDP
    }

    /// The length of a UDP datagram's payload, if the packet has the datagram's header.
    pub fn datagram_len(&self) -> Option<usize> {
        let is_first = self.word(6) & 0x1fff == 0;
        (self.is_udp() && is_first).then(|| usize::from(self.word(IP_HEADER + 4)) - UDP_HEADER)
    }

    pub fn port(&self, port: Port) -> u16 {
        self.word(IP_HEADER + port as usize)
    }

    pub fn set_port(&mut self, port: Port, number: u16) {
        self.set_word(IP_HEADER + port as usize, number);
        self.clear_udp_checksum();
    }

    /// Flips a bit. A datagram still reaches its socket, as when a router's own memory is at fault.
    pub fn damage(&mut self, random: u64) {
        let payload = self.0.get_mut(IP_HEADER + UDP_HEADER..).unwrap_or_default();
        if let Some(bit) = (random as usize).checked_rem(8 * payload.len()) {
            payload[bit / 8] ^= 1 << (bit % 8);
        }
        if self.datagram_len().is_some() {
            self.clear_udp_checksum();
        }
    }

    /// Lowers the segment size that a SYN offers, as a tunnel's router does. Linux puts it first.
    pub fn clamp_segments(&mut self, mtu: usize) {
        const SYN: u8 = 2;
        const SEGMENT_SIZE: u16 = 0x0204;
        let options = IP_HEADER + TCP_HEADER;
        let is_syn =
            self.0[9] == TCP && self.0.len() >= options + 4 && self.0[IP_HEADER + 13] & SYN != 0;
        if is_syn && self.word(options) == SEGMENT_SIZE {
            let old = self.word(options + 2);
            let new = usize::from(old).min(mtu.saturating_sub(options)) as u16;
            self.set_word(options + 2, new);
            // RFC 1624.
            let (sum, carry) = (!self.word(IP_HEADER + 16)).overflowing_add(!(old - new));
            self.set_word(IP_HEADER + 16, !(sum + u16::from(carry)));
        }
    }

    /// Over IPv4, zero means that there is none.
    fn clear_udp_checksum(&mut self) {
        self.set_word(IP_HEADER + 6, 0);
    }

    fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }

    fn set_word(&mut self, at: usize, word: u16) {
        self.0[at..at + 2].copy_from_slice(&word.to_be_bytes());
    }
}
