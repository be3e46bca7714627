//! Answers the calls that AMD's device library makes on its host for `printf`, `assert` and `malloc`. Text goes
//! to the [console].
//!
//! A wave pops a packet from a free stack, fills it, pushes it on a ready stack, and waits for the host to
//! clear the packet's ready flag. The simulator and HIP's streams each give a [`Server`] the memory of those
//! stacks. On a padded bus, `backend-hip/src/hsa/hostcalls.hip` does the same on the GPU.

mod length;

use std::collections::VecDeque;

use evenbeat_core::console::{self, CREDIT, Kind, Message, Owner, Packets, RESERVED, Words};

pub use self::length::length;

/// The places of words in a buffer, which starts with the structure that holds both stacks.
const READY_STACK: u64 = 4;
const DOORBELL: u64 = 64;
const UNUSED: u64 = 128;
const HEADERS: u64 = 512;
/// A header has the next entry of its stack, the lanes that call, and the service below the ready flag.
const HEADER_WORDS: u64 = 3;
const LANE_WORDS: u64 = 8;
const PAYLOAD_WORDS: u64 = 64 * LANE_WORDS;

const PRINTF: u32 = 2;
const DEVICE_MEMORY: u32 = 3;
/// The first word of a lane's text also has this flag, and the count of its other words.
const IS_FIRST: u64 = 1;
const COUNT_SHIFT: u32 = 5;

/// What a server works on.
pub trait Host {
    /// Reads a word of its buffer, before anything that follows.
    fn load(&mut self, index: u64) -> u64;
    /// Writes one, after all that came before.
    fn store(&mut self, index: u64, word: u64);
    /// Exchanges one for zero.
    fn take(&mut self, index: u64) -> u64;
    /// With no console, text is dropped.
    fn console(&mut self) -> Option<&mut dyn Words>;
    /// GPU memory for `malloc`, aligned to 2 MiB if it is of that size.
    fn allocate(&mut self, bytes: u64) -> Option<u64>;
    /// Says whether that was the address of some.
    fn free(&mut self, addr: u64) -> bool;
}

/// Why a kernel cannot be answered.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum BadCall {
    /// It has written over its buffer, or has too many calls unfinished.
    #[error("its calls to the host are malformed")]
    Malformed,
    /// It asks for something else, as a sanitizer does.
    #[error("no host service {0}")]
    Service(u32),
    /// It frees what it does not have.
    #[error("it frees {0:#x}, which is not from malloc")]
    Free(u64),
}

/// Answers the kernels that are given one buffer.
pub struct Server {
    packets: u64,
    /// Whether each call waits until its text has been sent on.
    waits: bool,
    /// The packets that have left the ready stack and are not answered yet, each with its owner.
    taken: VecDeque<(u64, Owner)>,
    /// How far the console must have sent before the first of those is released.
    awaited: u64,
    /// Those that are answered and wait for that, each with its place.
    held: VecDeque<(u64, u64)>,
    calls: Packets,
}

impl Server {
    /// The place in a buffer of some bytes that stay zeros.
    pub const ZEROS: u64 = UNUSED * 8;

    /// The size of the buffer for a GPU that holds so many waves.
    pub fn bytes(waves: u32) -> u64 {
        let packets = u64::from(waves) + 1;
        payload(packets, packets + 1) * 8
    }

    /// Prepares a buffer of zeros, which kernels find at `addr`.
    pub fn new(host: &mut dyn Host, addr: u64, waves: u32, waits: bool) -> Self {
        // Entry zero ends a stack.
        let packets = u64::from(waves) + 1;
        (1..=packets).for_each(|index| host.store(header(index), index - 1));
        let [headers, payloads, doorbell] =
            [HEADERS, payload(packets, 0), DOORBELL].map(|index| addr + index * 8);
        let buffer = [headers, payloads, doorbell, packets, 0, index_mask(packets)];
        (0..).zip(buffer).for_each(|(index, word)| host.store(index, word));
        // It is an ordinary signal with no mailbox, so ringing it raises no interrupt.
        host.store(DOORBELL, 1);
        let (taken, held, calls) = Default::default();
        Self { packets, waits, taken, awaited: 0, held, calls }
    }

    /// Answers the packets that are ready, as far as the console has room. `owner` says whose the new ones are.
    pub fn serve(
        &mut self,
        host: &mut dyn Host,
        owner: impl FnOnce(&mut dyn Words) -> Owner,
    ) -> Result<(), BadCall> {
        let mut entry = host.take(READY_STACK);
        let owner = host.console().filter(|_| entry != 0).map(owner).unwrap_or_default();
        while entry != 0 {
            let index = entry & index_mask(self.packets);
            if index > self.packets || (self.taken.len() + self.held.len()) as u64 > self.packets {
                return Err(BadCall::Malformed);
            }
            self.taken.push_back((index, owner));
            entry = host.load(header(index));
        }
        while let Some(&(index, owner)) = self.taken.front()
            && self.answer(host, index, owner)?
        {
            self.taken.pop_front();
            match std::mem::take(&mut self.awaited) {
                0 => release(host, index),
                place => self.held.push_back((index, place)),
            }
        }
        let sent = host.console().map_or(0, |console| console.load(CREDIT) / 2);
        while let Some((index, _)) = self.held.pop_front_if(|(_, place)| *place <= sent) {
            release(host, index);
        }
        Ok(())
    }

    /// Says whether all of a packet's lanes have their answers.
    fn answer(&mut self, host: &mut dyn Host, index: u64, owner: Owner) -> Result<bool, BadCall> {
        let mut lanes = host.load(header(index) + 1);
        let service = host.load(header(index) + 2) as u32;
        while lanes != 0 {
            let lane =
                payload(self.packets, index) + u64::from(lanes.trailing_zeros()) * LANE_WORDS;
            let words: [_; LANE_WORDS as usize] =
                std::array::from_fn(|at| host.load(lane + at as u64));
            let answer = match (service, words) {
                (PRINTF, _) => {
                    host.console().map_or(Ok(Some(0)), |it| self.print(it, owner, words))?
                }
                (DEVICE_MEMORY, [0, bytes, ..]) => Some(host.allocate(bytes).unwrap_or(0)),
                (DEVICE_MEMORY, [addr, ..]) if host.free(addr) => Some(0),
                (DEVICE_MEMORY, [addr, ..]) => return Err(BadCall::Free(addr)),
                _ => return Err(BadCall::Service(service)),
            };
            let Some(answer) = answer else { return Ok(false) };
            host.store(lane, answer);
            lanes &= lanes - 1;
            host.store(header(index) + 1, lanes);
        }
        Ok(true)
    }

    /// Gives `None` if the console has no room.
    fn print(
        &mut self,
        console: &mut dyn Words,
        owner: Owner,
        mut words: [u64; LANE_WORDS as usize],
    ) -> Result<Option<u64>, BadCall> {
        if words[0] & IS_FIRST != 0 {
            words[0] = words[0] & 0xfe | console.load(RESERVED) << Packets::NUMBER_SHIFT;
        }
        let packet = words.map(u64::to_le_bytes);
        let packet = packet[..=(words[0] >> COUNT_SHIFT & 7) as usize].as_flattened();
        let Some(end) = console::append(console, Kind::HipPrintf, owner, packet) else {
            return Ok(None);
        };
        let Some(body) = self.calls.join(packet).map_err(|_| BadCall::Malformed)? else {
            return Ok(Some(words[0]));
        };
        if self.waits || console.load(CREDIT) == 0 {
            self.awaited = end;
        }
        Ok(Some(length(&Message { kind: Kind::HipPrintf, body }) as u64))
    }
}

fn release(host: &mut dyn Host, index: u64) {
    let service = host.load(header(index) + 2) as u32;
    host.store(header(index) + 2, service.into());
}

fn header(index: u64) -> u64 {
    HEADERS + index * HEADER_WORDS
}

fn payload(packets: u64, index: u64) -> u64 {
    header(packets + 1).next_multiple_of(PAYLOAD_WORDS) + index * PAYLOAD_WORDS
}

/// An entry of a stack is an index, and above it a count of reuses.
fn index_mask(packets: u64) -> u64 {
    (packets + 1).next_power_of_two() - 1
}
