//! The shipped cipher code takes the same steps whatever its secrets are.

use aes_gcm::aead::Aead;
use aes_gcm::{Aes256Gcm, KeyInit};
use evenbeat_backend_sim::{AddressSpace, Arch, TraceEvent};
use evenbeat_core::device::{Builtin, DeviceAddr, Key, MAC_BYTES, Nonce, Tag, TagAt};
use evenbeat_kernels::{Plan, amd_code};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::compiler::{self, Library};
use crate::traced::{DATA, Leak, Traced, first_leak};

/// Lengths and compute units: part of a cipher block, one wave, several rows for each thread, and
/// several blocks of threads.
const SHAPES: [(u32, u32); 4] = [(5, 1), (512, 1), (17_001, 1), (13_000, 3)];
const RANDOM_SECRETS: u64 = 3;

const CELL: DeviceAddr = DeviceAddr(DATA);
const SCRATCH: DeviceAddr = DeviceAddr(DATA + (1 << 20));
const TAG: TagAt = TagAt { word: DeviceAddr(SCRATCH.0 + (4 << 10)), tag: Tag(1) };
const FAILURES: DeviceAddr = DeviceAddr(TAG.word.0 + 8);
const FROM: DeviceAddr = DeviceAddr(DATA + (2 << 20));
const TO: DeviceAddr = DeviceAddr(DATA + (3 << 20));
const NONCE: Nonce = *b"public nonce";

#[derive(Clone)]
struct Secrets {
    name: String,
    key: [u8; 32],
    data: Vec<u8>,
    used: u32,
}

impl Secrets {
    fn random(seed: u64, len: u32) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut key = [0; 32];
        let mut data = vec![0; len as usize];
        random.fill_bytes(&mut key);
        random.fill_bytes(&mut data);
        Self { name: format!("seed {seed}"), key, data, used: len }
    }

    /// Random ones, and those for which a shortcut would be most likely. All use the whole length.
    fn all(len: u32) -> Vec<Self> {
        let plain = |name: &str, byte| Self {
            name: name.into(),
            key: [byte; 32],
            data: vec![byte; len as usize],
            used: len,
        };
        // Such data is the key stream, and leaves the hash nothing but zeros.
        let mut cancelling = plain("zero ciphertext", 0);
        cancelling.data = cancelling.sealed()[..len as usize].to_vec();
        let edges = [plain("zeros", 0), plain("ones", 0xff)];
        let random = (0..RANDOM_SECRETS).map(|seed| Self::random(seed, len));
        random.chain(edges).chain([cancelling]).collect()
    }

    fn padded(&self) -> Vec<u8> {
        let mut data = self.data.clone();
        data[self.used as usize..].fill(0);
        data
    }

    fn sealed(&self) -> Vec<u8> {
        let used = &self.data[..self.used as usize];
        Aes256Gcm::new(&self.key.into()).encrypt(&NONCE.into(), used).unwrap()
    }
}

/// A new machine with a key, since decoding an instruction affects whose turn comes next.
struct Cipher {
    gpu: Traced<'static>,
    units: u32,
}

impl Cipher {
    fn new(arch: Arch, units: u32, key: [u8; 32]) -> (Self, Vec<TraceEvent>) {
        let gpu = Traced::new(arch, amd_code(&arch.to_string()).unwrap());
        let mut cipher = Self { gpu, units };
        let steps = cipher.run(&Builtin::InstallKey { cell: CELL, key: Key(key) }, &[]);
        (cipher, steps)
    }

    fn seal(&mut self, data: &[u8], used: u32) -> Vec<TraceEvent> {
        let cell = CELL;
        let nonce = NONCE;
        let scratch = SCRATCH;
        let from = FROM;
        let to = TO;
        let after = TagAt { tag: Tag(0), ..TAG };
        let len = data.len() as u32;
        self.run(&Builtin::Seal { cell, nonce, scratch, after, from, used, len, to }, data)
    }

    fn open(&mut self, sealed: &[u8], len: u32) -> Vec<TraceEvent> {
        let cell = CELL;
        let nonce = NONCE;
        let scratch = SCRATCH;
        let from = FROM;
        let to = TO;
        let tag = TAG;
        let failures = FAILURES;
        let used = (sealed.len() - MAC_BYTES) as u32;
        self.run(
            &Builtin::Open { cell, nonce, scratch, from, used, len, to, tag, failures },
            sealed,
        )
    }

    fn run(&mut self, kernel: &Builtin, input: &[u8]) -> Vec<TraceEvent> {
        self.gpu.machine.memory.write(FROM.0, input).unwrap();
        Plan::with(kernel, self.units, |plan| {
            self.gpu.run(plan.kernel.name(), plan.blocks, plan.threads, plan.args())
        })
    }

    fn read(&self, addr: DeviceAddr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.gpu.machine.memory.read(addr.0, &mut bytes).unwrap();
        bytes
    }

    /// The tag, and the count of failures.
    fn verdict(&self) -> [u8; 2] {
        [TAG.word, FAILURES].map(|word| self.read(word, 1)[0])
    }
}

/// The steps of key setup, seal and open, which must give the right results.
fn steps(arch: Arch, units: u32, secrets: &Secrets) -> [Vec<TraceEvent>; 3] {
    let (mut cipher, install) = Cipher::new(arch, units, secrets.key);
    let sealed = secrets.sealed();
    let seal = cipher.seal(&secrets.data, secrets.used);
    assert!(cipher.read(TO, sealed.len()) == sealed, "{}", secrets.name);
    let open = cipher.open(&sealed, secrets.data.len() as u32);
    assert!(cipher.read(TO, secrets.data.len()) == secrets.padded(), "{}", secrets.name);
    assert_eq!(cipher.verdict(), [1, 0]);
    [install, seal, open]
}

#[test]
fn no_key_or_data_changes_the_steps() {
    for (arch, (len, units)) in Arch::ALL.into_iter().flat_map(|arch| SHAPES.map(|it| (arch, it))) {
        let all = Secrets::all(len);
        let expected = steps(arch, units, &all[0]);
        for secrets in &all[1..] {
            let found = steps(arch, units, secrets);
            for (index, kernel) in ["key setup", "seal", "open"].into_iter().enumerate() {
                let case = format!("{kernel} on {arch}, {len} bytes, {}", secrets.name);
                assert_eq!(first_leak(arch, &expected[index], &found[index]), None, "{case}");
                assert!(expected[index] != found[index], "no table saw a secret: {case}");
            }
        }
    }
}

#[test]
fn the_count_of_used_bytes_changes_only_the_order_of_the_words_and_the_place_of_the_mac() {
    for (arch, (len, units)) in Arch::ALL.into_iter().flat_map(|arch| SHAPES.map(|it| (arch, it))) {
        let run = |used| {
            let [_, seal, open] = steps(arch, units, &Secrets { used, ..Secrets::random(0, len) });
            [seal, open].map(without_order)
        };
        let expected = run(len);
        for used in [0, 1, len / 3, len / 32 * 16, len - 1] {
            for (expected, found) in expected.iter().zip(run(used)) {
                let case = format!("{used} of {len} bytes on {arch}");
                assert_eq!(first_leak(arch, &expected.steps, &found.steps), None, "{case}");
                assert!(expected.words == found.words, "other words moved: {case}");
            }
        }
    }
}

/// A trace in which all addresses within the record are the same, and the record's words that it
/// moved.
struct Unordered {
    steps: Vec<TraceEvent>,
    words: Vec<u64>,
}

/// What a kernel moves of the record after its last use of shared memory is the MAC.
fn without_order(mut steps: Vec<TraceEvent>) -> Unordered {
    let mut words = Vec::new();
    let mut is_mac = true;
    for step in steps.iter_mut().rev() {
        let TraceEvent::Access { space, lanes, .. } = step else { continue };
        is_mac &= *space != AddressSpace::Shared;
        for (_, addr) in lanes.iter_mut().filter(|(_, addr)| *addr >= FROM.0) {
            words.extend((!is_mac).then_some(*addr));
            *addr = FROM.0;
        }
    }
    assert!(!words.is_empty());
    words.sort_unstable();
    Unordered { steps, words }
}

#[test]
fn a_wrong_mac_changes_no_step() {
    let (len, units) = SHAPES[3];
    for arch in Arch::ALL {
        let open = |seed, flipped: Option<u32>| {
            let secrets = Secrets::random(seed, len);
            let mut sealed = secrets.sealed();
            flipped.into_iter().for_each(|at| sealed[at as usize] ^= 1);
            let (mut cipher, _) = Cipher::new(arch, units, secrets.key);
            let steps = cipher.open(&sealed, len);
            assert_eq!(cipher.verdict(), if flipped.is_some() { [0, 1] } else { [1, 0] });
            steps
        };
        let right = open(0, None);
        for at in [0, len - 1, len, len + 4, len + 8, len + 15] {
            assert_eq!(
                first_leak(arch, &right, &open(at.into(), Some(at))),
                None,
                "{arch}, byte {at}"
            );
        }
    }
}

#[test]
fn each_kind_of_leak_is_caught() {
    for arch in Arch::ALL {
        let code = compiler::for_gpu("leaks", arch, "-O2", Library::None);
        for (kernel, expected) in [
            ("branch", Some(Leak::Branch)),
            ("mask", Some(Leak::Mask)),
            ("vector_address", Some(Leak::Address)),
            ("scalar_address", Some(Leak::Address)),
            ("bank", Some(Leak::Bank)),
            ("conflict", Some(Leak::Conflict)),
            ("own_of_32_banks", (arch == Arch::Gfx950).then_some(Leak::Bank)),
            ("own_of_64_banks", None),
        ] {
            let [one, other] = [0, 1].map(|secret| {
                let args = [DATA, secret].map(u64::to_le_bytes);
                Traced::new(arch, &code).run(kernel, 1, 64, args.as_flattened())
            });
            assert!(one != other, "{kernel} on {arch} ignores its secret");
            let found = first_leak(arch, &one, &other).map(|(_, leak)| leak);
            assert_eq!(found, expected, "{kernel} on {arch}");
        }
    }
}
