//! The key schedule: a key for each purpose, GPU, connection, direction and epoch.
//!
//! TLS exports a secret for each path, from which [`wire`](crate::wire) derives the keys of packets, and one
//! for the session. [`FlowSecrets`] are derived from that, and [bound](bind) to what a flow's two ends have
//! agreed between themselves. Each secret starts a [`Chain`] of keys, and
//! every nonce is a counter.

use serde::{Deserialize, Serialize};

use crate::device::{Direction, Key, MAC_BYTES, Nonce};
use crate::failure::{Failure, Violation};
use crate::params::{Connection, Flow};
use crate::restart::Generation;

/// A peer's counter may skip this many epochs at once. Each costs us a derivation.
const LONGEST_SKIP: u64 = 4096;

/// AES-256-GCM and a key derivation function, which the core takes from its caller.
pub trait Cipher: Send + Sized {
    /// HKDF-Expand with SHA-256.
    fn derive(secret: &Key, label: &[u8]) -> Key;

    /// Expands a key. The expansion is wiped when dropped.
    fn new(key: &Key) -> Self;

    /// Encrypts in place, and returns the MAC.
    fn seal(&self, nonce: Nonce, associated: &[u8], data: &mut [u8]) -> [u8; MAC_BYTES];

    /// Decrypts in place, and says whether the MAC was right. If not, `data` means nothing.
    #[must_use]
    fn open(&self, nonce: Nonce, associated: &[u8], data: &mut [u8], mac: &[u8; MAC_BYTES])
    -> bool;

    /// Some bytes that a random sample selects. A key that is used for this is used for nothing else.
    fn keystream(&self, sample: [u8; MAC_BYTES]) -> [u8; 8] {
        let mut bytes = [0; 8];
        self.seal(std::array::from_fn(|index| sample[index]), &[], &mut bytes);
        bytes
    }
}

/// What a client has agreed with the workers of one GPU, unknown to the server's main process.
pub trait Agreements: Send + Sync {
    /// Takes the public key of a later worker, which comes before anything else from it.
    fn on_share(&self, generation: Generation, share: &[u8]);

    /// For a worker whose public key never came, it is one that nobody has.
    fn agreed(&self, generation: Generation) -> Key;
}

/// Makes a secret that the server's main process knows into one that only a flow's two ends do.
pub fn bind<C: Cipher>(secret: &Key, agreed: &Key) -> Box<Key> {
    Box::new(C::derive(agreed, &secret.0))
}

/// The secrets of one flow. Each starts a [`Chain`].
///
/// Secrets are boxed throughout, since moving one would leave a copy that nothing wipes.
pub struct FlowSecrets {
    /// For bodies that the GPU seals or opens.
    pub gpu: Box<Key>,
    /// The same, for the workers that follow each restart.
    pub restarts: RestartSecrets,
}

impl FlowSecrets {
    /// Derives them from the secret that the session's first handshake exported.
    pub fn derive<C: Cipher>(
        exported: &Key,
        gpu: u8,
        connection: Connection,
        direction: Direction,
    ) -> Self {
        let secret = |purpose: &[u8]| {
            let flow = [gpu, connection.wire_index() as u8, direction as u8];
            let label = [b"evenbeat ", purpose, &flow].concat();
            Box::new(C::derive(exported, &label))
        };
        Self { gpu: secret(b"gpu"), restarts: RestartSecrets::new(secret(b"restarts")) }
    }
}

/// The secrets of one connection that the worker passes to the GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuSecrets {
    /// Opens data up.
    pub up: Box<Key>,
    /// Seals data down. On the connection for commands, it seals the status block for the bus.
    pub down: Box<Key>,
}

/// The source of one flow's GPU secrets for later generations of workers. No worker sees it, and
/// moving on destroys the means to derive earlier ones.
#[derive(Clone)]
pub struct RestartSecrets {
    next: Box<Key>,
    generation: Generation,
}

impl RestartSecrets {
    fn new(secret: Box<Key>) -> Self {
        Self { next: secret, generation: Generation::default() }
    }

    /// The secret of a generation, unless that is no later than the last one asked for.
    pub fn advance<C: Cipher>(&mut self, to: Generation) -> Option<Box<Key>> {
        let mut secret = None;
        while self.generation < to {
            secret = Some(Box::new(C::derive(&self.next, b"gpu")));
            *self.next = C::derive(&self.next, b"next");
            self.generation.0 += 1;
        }
        secret
    }
}

/// The keys of successive epochs. An epoch is a fixed number of counters, so both ends change keys
/// without a word. Moving to an epoch destroys the means to derive earlier ones.
pub struct Chain<C> {
    /// The secret of the epoch after this one.
    next: Box<Key>,
    key: Box<Key>,
    cipher: C,
    epoch: u64,
    epoch_records: u64,
}

impl<C: Cipher> Chain<C> {
    /// Starts at epoch zero.
    pub fn new(secret: &Key, flow: &Flow) -> Self {
        Self::with_epoch(secret, flow.epoch_records)
    }

    /// The same, for epochs of so many counters.
    pub(crate) fn with_epoch(secret: &Key, epoch_records: u64) -> Self {
        let key = Box::new(C::derive(secret, b"key"));
        Self {
            next: Box::new(C::derive(secret, b"next")),
            cipher: C::new(&key),
            key,
            epoch: 0,
            epoch_records,
        }
    }

    /// Whether a counter belongs to the current epoch.
    pub fn covers(&self, counter: u64) -> bool {
        counter / self.epoch_records == self.epoch
    }

    /// Moves on to a counter's epoch.
    pub fn advance(&mut self, counter: u64) -> Result<(), Failure> {
        let skip = (counter / self.epoch_records)
            .checked_sub(self.epoch)
            .filter(|&skip| skip <= LONGEST_SKIP);
        let skip = skip.ok_or(Violation::CounterOutOfRange)?;
        for _ in 0..skip {
            *self.key = C::derive(&self.next, b"key");
            *self.next = C::derive(&self.next, b"next");
        }
        if skip > 0 {
            self.epoch += skip;
            self.cipher = C::new(&self.key);
        }
        Ok(())
    }

    /// A copy that has moved on to a counter's epoch, if that is later by at most `most`.
    pub(crate) fn ahead(&self, counter: u64, most: u64) -> Option<Self> {
        (counter / self.epoch_records)
            .checked_sub(self.epoch)
            .filter(|skip| (1..=most).contains(skip))?;
        let next = Self::with_epoch(&self.next, self.epoch_records);
        let mut later = Self { epoch: self.epoch + 1, ..next };
        later.advance(counter).ok().map(|()| later)
    }

    /// The current epoch's key.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Seals `sealed` in place. Its last bytes take the MAC. No counter may be used twice.
    pub fn seal(&mut self, counter: u64, associated: &[u8], sealed: &mut [u8]) {
        self.advance(counter).expect("our own counters rise slowly");
        let (data, mac) = sealed.split_last_chunk_mut().expect("the caller leaves room for a MAC");
        *mac = self.cipher.seal(nonce(counter), associated, data);
    }

    /// The inverse of [`seal`](Self::seal). Says whether the MAC was right.
    #[must_use]
    pub fn open(&mut self, counter: u64, associated: &[u8], sealed: &mut [u8]) -> bool {
        let Some((data, mac)) = sealed.split_last_chunk_mut() else { return false };
        self.advance(counter).is_ok() && self.cipher.open(nonce(counter), associated, data, mac)
    }
}

/// The nonce for a counter: four zeros, and then the counter, big-endian.
pub fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    nonce
}
