//! Seal and open, against the `aes-gcm` crate.

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use evenbeat_core::device::{
    Builtin, DeviceAddr, KEY_CELL_BYTES, Key, MAC_BYTES, Nonce, Region, SCRATCH_BYTES, Tag, TagAt,
};
use evenbeat_core::self_test::self_test;

use crate::harness::{Harness, PIPELINE, PROGRAM, assert_same};

const MAC: u64 = MAC_BYTES as u64;

/// The memory of records of up to some length, and the key and nonce in use.
pub struct CipherState {
    cell: DeviceAddr,
    scratch: DeviceAddr,
    plain: DeviceAddr,
    sealed: DeviceAddr,
    failures: DeviceAddr,
    pub tag: TagAt,
    key: [u8; 32],
    nonce: Nonce,
}

impl CipherState {
    pub fn new(harness: &mut Harness<'_>, most: u64) -> Self {
        let mut state = Self {
            cell: harness.device().private_memory(),
            scratch: harness.allocate(SCRATCH_BYTES),
            plain: harness.allocate(most + 64).offset(16),
            sealed: harness.allocate(most + 64).offset(16),
            failures: harness.allocate(8),
            tag: harness.tag(),
            key: [0; 32],
            nonce: [0; 12],
        };
        harness.write(state.tag.word, &state.tag.tag.0.to_le_bytes());
        state.rekey(harness);
        state
    }

    pub fn seal(&self, used: u64, len: u64) -> Builtin {
        let &Self { cell, nonce, scratch, tag: after, plain: from, sealed: to, .. } = self;
        Builtin::Seal { cell, nonce, scratch, after, from, used: used as u32, len: len as u32, to }
    }

    /// Opens to the next tag.
    fn open(&mut self, used: u64, len: u64) -> Builtin {
        self.tag.tag.0 += 1;
        let &mut Self { cell, nonce, scratch, tag, failures, sealed: from, plain: to, .. } = self;
        Builtin::Open {
            cell,
            nonce,
            scratch,
            from,
            used: used as u32,
            len: len as u32,
            to,
            tag,
            failures,
        }
    }

    fn rekey(&mut self, harness: &mut Harness<'_>) {
        self.key = harness.array();
        self.nonce = harness.array();
        harness.run(PIPELINE, &Builtin::InstallKey { cell: self.cell, key: Key(self.key) });
    }

    /// Installing a key is slow under emulation, so only some cases get a new one.
    fn vary(&mut self, harness: &mut Harness<'_>, case: usize) {
        self.nonce = harness.array();
        if (case as u64 + 1).is_multiple_of(harness.size.pick(8, 4, 1)) {
            self.rekey(harness);
        }
    }

    /// The record that holds these bytes.
    fn reference(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let cipher = Aes256Gcm::new(&self.key.into());
        cipher.encrypt_in_place(&self.nonce.into(), &[], &mut bytes).unwrap();
        bytes
    }

    /// All that a seal of `len` writes, if these are its used bytes.
    fn reference_with_tail(&self, plain: &[u8], len: u64) -> Vec<u8> {
        let written = (len.next_multiple_of(16) + MAC) as usize;
        let mut all = self.reference(vec![0; written]);
        all.truncate(written);
        let record = self.reference(plain.to_vec());
        all[..record.len()].copy_from_slice(&record);
        all
    }
}

pub fn seal_matches_aes_gcm(harness: &mut Harness<'_>) {
    let mut state = CipherState::new(harness, harness.size.bytes());
    // A tag that has been overtaken is as good as one that is current.
    state.tag.tag.0 -= 1;
    for (case, len) in lengths(harness).into_iter().enumerate() {
        state.vary(harness, case);
        let used = used(harness, case, len);
        let plain = harness.write_random(state.plain, len + 16);
        let mut expected = harness.write_random(state.sealed, len + MAC + 32);
        let seal = state.seal(used, len);
        harness.run(Harness::either_queue(case), &seal);
        let written = state.reference_with_tail(&plain[..used as usize], len);
        expected[..written.len()].copy_from_slice(&written);
        harness.expect(state.sealed, &expected, seal);
    }
}

pub fn open_matches_aes_gcm(harness: &mut Harness<'_>) {
    let mut state = CipherState::new(harness, harness.size.bytes());
    for (case, len) in lengths(harness).into_iter().enumerate() {
        state.vary(harness, case);
        let used = used(harness, case, len);
        let plain = harness.bytes(used);
        let mut expected = harness.write_random(state.plain, len + 32);
        expected[..len.next_multiple_of(16) as usize].fill(0);
        expected[..used as usize].copy_from_slice(&plain);
        harness.write_random(state.sealed, len + MAC);
        harness.write(state.sealed, &state.reference(plain));
        let queue = Harness::either_queue(case);
        let open = state.open(used, len);
        harness.submit(queue, &open);
        harness.await_tag(state.tag);
        harness.expect(state.plain, &expected, open);
        harness.finish(queue);
    }
    assert_eq!(harness.read_word(state.failures), 0);
}

pub fn open_counts_forgeries(harness: &mut Harness<'_>) {
    let len = harness.size.bytes() / 4 + 5;
    let capacity = len + 1000;
    let mut state = CipherState::new(harness, capacity);
    let record = state.reference(harness.bytes(len));
    let Tag(before) = state.tag.tag;
    let mut forgeries = 0;
    let mut expect_refusal = |harness: &mut Harness<'_>,
                              state: &mut CipherState,
                              record: &[u8],
                              len| {
        harness.write(state.sealed, record);
        harness.run(Harness::either_queue(forgeries), &state.open(len, capacity));
        forgeries += 1;
        assert_eq!(harness.read_word(state.failures), forgeries as u64, "forgeries counted");
        assert_eq!(harness.read_word(state.tag.word), before, "the tag after forgery {forgeries}");
    };

    let random: Vec<u64> = (0..harness.size.cases() / 4).map(|_| harness.below(len)).collect();
    for at in [0, len - 1, len, len + 4, len + 8, len + 15].into_iter().chain(random) {
        let mut altered = record.clone();
        altered[at as usize] ^= 1 << harness.below(8);
        expect_refusal(harness, &mut state, &altered, len);
    }
    expect_refusal(harness, &mut state, &record[16..], len - 16);
    state.nonce[11] ^= 1;
    expect_refusal(harness, &mut state, &record, len);

    state.nonce[11] ^= 1;
    harness.run(PIPELINE, &state.open(len, capacity));
    assert_eq!(harness.read_word(state.tag.word), state.tag.tag.0, "the true record's tag");
}

pub fn a_cell_keeps_nothing_of_an_old_key(harness: &mut Harness<'_>) {
    let mut state = CipherState::new(harness, 0);
    let fresh = harness.allocate(KEY_CELL_BYTES);
    state.rekey(harness);
    harness.run(PIPELINE, &Builtin::InstallKey { cell: fresh, key: Key(state.key) });
    let expected = harness.read(fresh, KEY_CELL_BYTES);
    harness.expect(state.cell, &expected, "a cell that has held two keys");
}

pub fn changing_plaintext_seals_to_a_valid_record(harness: &mut Harness<'_>) {
    let len = harness.size.bytes() / 4;
    let state = CipherState::new(harness, len);
    for _ in 0..harness.size.cases() / 4 {
        for round in 0..8 {
            let to = Region::linear(state.plain, len);
            harness.submit(PROGRAM, &Builtin::Fill { to, pattern: [round; 4] });
            if round == 2 {
                harness.submit(PIPELINE, &state.seal(len, len));
            }
        }
        harness.finish(PIPELINE);
        harness.finish(PROGRAM);
        let mut record = harness.read(state.sealed, len + MAC);
        let cipher = Aes256Gcm::new(&state.key.into());
        cipher.decrypt_in_place(&state.nonce.into(), &[], &mut record).expect("a valid record");
        assert!(record.chunks(8).all(|word| word == [word[0]; 8]), "a torn word");
    }
}

/// On a real GPU this is the longest that a record can be.
pub fn the_longest_record_matches_aes_gcm(harness: &mut Harness<'_>) {
    let len = harness.size.pick(300 << 10, 5 << 20, 1 << 32) - 1;
    harness.setup.arena_bytes = Some((2 * len).next_multiple_of(1 << 20) + (1 << 20));
    let mut state = CipherState::new(harness, len);
    let used = len - 21;
    let to = Region::linear(state.plain, len);
    harness.submit(PROGRAM, &Builtin::Fill { to, pattern: [7; 4] });
    harness.run(PROGRAM, &state.seal(used, len));
    let mut plain = Vec::with_capacity((len + MAC) as usize);
    plain.resize(used as usize, 7);
    let mut end = vec![7; 64 - 21];
    end.resize(64, 0);
    let record = state.reference(plain);
    for (at, expected) in (0..).step_by(1 << 28).zip(record.chunks(1 << 28)) {
        assert_same(&harness.read(state.sealed.offset(at), expected.len() as u64), expected, at);
    }
    harness.run(PROGRAM, &state.open(used, len));
    assert_eq!(harness.read_word(state.tag.word), state.tag.tag.0);
    harness.expect(state.plain.offset(len - 64), &end, "the end of the plaintext");
}

pub fn the_self_test_passes_and_cleans_up(harness: &mut Harness<'_>) {
    self_test(harness.device()).unwrap();
    let private = harness.device().private_memory();
    let len = harness.setup.private_bytes;
    harness.expect(private, &vec![0; len as usize], "the private memory");
}

/// All of a record, any part of it, a short part, or none.
fn used(harness: &mut Harness<'_>, case: usize, len: u64) -> u64 {
    [len, harness.below(len + 1), harness.length(len), len.saturating_sub(16), 0][case % 5]
}

/// Lengths at the edges of a cipher block and of a block of threads, and then random ones.
fn lengths(harness: &mut Harness<'_>) -> Vec<u64> {
    let most = harness.size.bytes();
    let edges = [0, 1, 15, 16, 17, 4096, 8160, 8161, 8176, 8177, 8192, most - 1, most];
    edges.into_iter().chain((0..harness.size.cases()).map(|_| harness.length(most))).collect()
}
