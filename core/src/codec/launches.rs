//! Launches, coded against earlier ones.
//!
//! Most launches repeat an earlier one with few bytes changed. The client and the worker keep the
//! same [`History`] of them, each as an *image*: its fields at fixed places, and then its arguments.
//! A launch travels as the differences of its image from a *base*:
//!
//! ```text
//! | MARK | queue | how far back the base is | differences |
//! | MARK | queue | 0 | the length of the arguments | differences from zeros |
//! ```
//!
//! Its image then joins the history, unless it equals its base. Only the client searches for a base.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::history::History;
use super::{differences, encode_to};
use crate::bulk::Slab;
use crate::console::Owner;
use crate::device::{Launch, ModuleId};
use crate::limits::{ARGUMENT_BYTES, LAUNCH_HISTORY};
use crate::record::QueueId;

/// The first byte of a coded launch. No [`Instruction`](crate::message::Instruction) has it.
const MARK: u8 = 0x7f;
/// The 32-bit words of an image that come before the arguments.
const FIELDS: usize = 12;
const FIELD_BYTES: usize = FIELDS * size_of::<u32>();
/// The earlier launches of a kernel that are tried as a base.
const SEARCH_DEPTH: usize = 16;
/// A predicted base that differs in this few 64-bit words spares the search.
const CLOSE_ENOUGH: usize = 2;
/// The lists of earlier launches. Kernels that share one only make its search less thorough.
const KERNEL_LISTS: usize = 1024;

static ZEROS: [u8; FIELD_BYTES + ARGUMENT_BYTES] = [0; _];

/// The client's end.
pub(crate) struct LaunchEncoder {
    history: History,
    /// Those of an entry are at its number, modulo the length.
    links: Vec<Links>,
    /// The latest entry of each list.
    lists: Vec<u64>,
    /// Entries by the hash of their image.
    by_hash: Vec<u64>,
    /// The previous launch's entry, and its base.
    previous: u64,
    previous_base: u64,
    image: Vec<u8>,
    message: Vec<u8>,
}

/// The worker's end.
pub(crate) struct LaunchDecoder {
    history: History,
    image: Vec<u8>,
    /// Holds the arguments of decoded launches.
    arguments: Slab,
}

/// Where to look for a base. Zero is no entry.
#[derive(Clone, Copy, Default)]
struct Links {
    /// The entry before it in its kernel's list.
    earlier: u64,
    /// The launch that last came after it. In a loop, that is the best base for what comes next.
    follower: u64,
}

impl LaunchEncoder {
    pub(crate) fn new() -> Self {
        Self {
            history: History::new(),
            links: vec![Links::default(); LAUNCH_HISTORY],
            lists: vec![0; KERNEL_LISTS],
            by_hash: vec![0; LAUNCH_HISTORY],
            previous: 0,
            previous_base: 0,
            image: Vec::new(),
            message: Vec::new(),
        }
    }

    /// The message that enqueues a launch with at most [`ARGUMENT_BYTES`]. The worker must get every
    /// such message, in order.
    pub(crate) fn encode(&mut self, queue: QueueId, launch: &Launch) -> &[u8] {
        write_image(launch, &mut self.image);
        let list = (launch.module.0 as usize * 389 + launch.kernel as usize) % KERNEL_LISTS;
        let base = self.find_base(self.lists[list]);
        self.message.clear();
        let old = match self.history.get(base) {
            Some(old) => {
                encode_to(&(MARK, queue, self.history.latest() + 1 - base), &mut self.message);
                old
            }
            None => {
                encode_to(&(MARK, queue, 0_u64, launch.args.len()), &mut self.message);
                &ZEROS[..self.image.len()]
            }
        };
        let head = self.message.len();
        differences::write(old, &self.image, &mut self.message);

        let mut entry = base;
        if base == 0 || self.message.len() > head {
            entry = self.history.add(&self.image);
            let earlier = std::mem::replace(&mut self.lists[list], entry);
            self.links[slot(entry)] = Links { earlier, follower: 0 };
        }
        self.links[slot(self.previous)].follower = entry;
        self.previous = entry;
        self.previous_base = base;
        &self.message
    }

    /// The entry that is most like the image, or zero if none is closer than zeros are.
    fn find_base(&mut self, latest_of_kernel: u64) -> u64 {
        let predicted = self.links[slot(self.previous_base)].follower;
        if self.distance(predicted, CLOSE_ENOUGH + 1) <= CLOSE_ENOUGH {
            return predicted;
        }
        // An exact repeat, however old, lets the prediction find its place in a loop.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.image);
        let repeated = self.by_hash[slot(hash)];
        if self.distance(repeated, 1) == 0 {
            return repeated;
        }
        self.by_hash[slot(hash)] = self.history.latest() + 1;

        let earlier = |&entry: &u64| Some(self.links[slot(entry)].earlier);
        let of_kernel = std::iter::successors(Some(latest_of_kernel), earlier)
            .take_while(|&entry| self.history.get(entry).is_some())
            .take(SEARCH_DEPTH);
        let mut best = 0;
        let mut fewest = differences::count(&ZEROS[..self.image.len()], &self.image, usize::MAX);
        for entry in std::iter::once(predicted).chain(of_kernel) {
            let distance = self.distance(entry, fewest);
            if distance < fewest {
                best = entry;
                fewest = distance;
            }
        }
        best
    }

    /// The words in which an entry differs from the image, counted no further than `most`.
    fn distance(&self, entry: u64, most: usize) -> usize {
        let old = self.history.get(entry).filter(|old| old.len() == self.image.len());
        old.map_or(usize::MAX, |old| differences::count(old, &self.image, most))
    }
}

impl LaunchDecoder {
    pub(crate) fn new() -> Self {
        Self { history: History::new(), image: ZEROS.to_vec(), arguments: Slab::default() }
    }

    /// Whether a message is for [`decode`](Self::decode).
    pub(crate) fn takes(message: &[u8]) -> bool {
        message.first() == Some(&MARK)
    }

    /// Gives `None` if the message is malformed. The work is bounded by the launch's size.
    pub(crate) fn decode(&mut self, message: &[u8]) -> Option<(QueueId, Launch)> {
        let ((_, queue, back), rest) = postcard::take_from_bytes::<(u8, _, u64)>(message).ok()?;
        let (old, changes) = if back == 0 {
            let (len, changes) = postcard::take_from_bytes::<usize>(rest).ok()?;
            (ZEROS.get(..len.checked_add(FIELD_BYTES)?)?, changes)
        } else {
            (self.history.get((self.history.latest() + 1).checked_sub(back)?)?, rest)
        };
        old.clone_into(&mut self.image);
        differences::apply(changes, &mut self.image)?;
        if back == 0 || !changes.is_empty() {
            self.history.add(&self.image);
        }
        Some((queue, read_image(&self.image, &mut self.arguments)))
    }
}

fn slot(entry: u64) -> usize {
    (entry % LAUNCH_HISTORY as u64) as usize
}

fn write_image(launch: &Launch, image: &mut Vec<u8>) {
    let Launch {
        module,
        kernel,
        grid,
        block,
        short_by,
        cluster,
        shared_bytes,
        cooperative,
        owner,
        args,
    } = launch;
    image.clear();
    for word in [module.0, *kernel, *shared_bytes].iter().chain(grid).chain(block) {
        image.extend(word.to_le_bytes());
    }
    image.extend(short_by.iter().flat_map(|short| short.to_le_bytes()));
    image.extend(cluster);
    image.push(u8::from(*cooperative));
    image.extend(owner.0.to_le_bytes());
    image.extend_from_slice(args);
}

fn read_image(image: &[u8], arguments: &mut Slab) -> Launch {
    let (fields, args) = image.split_at(FIELD_BYTES);
    let word = |index: usize| u32::from_le_bytes(fields.as_chunks().0[index]);
    Launch {
        module: ModuleId(word(0)),
        kernel: word(1),
        shared_bytes: word(2),
        grid: [3, 4, 5].map(word),
        block: [6, 7, 8].map(word),
        short_by: [18, 19, 20].map(|index| u16::from_le_bytes(fields.as_chunks().0[index])),
        cluster: [42, 43, 44].map(|index| fields[index]),
        cooperative: fields[45] != 0,
        owner: Owner(u16::from_le_bytes([fields[46], fields[47]])),
        args: arguments.copy(args),
    }
}

#[cfg(test)]
mod tests;
