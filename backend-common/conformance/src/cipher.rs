//! Seal and open, against the `aes-gcm` crate.

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use evenbeat_core::device::{
    Builtin, DeviceAddr, KEY_CELL_BYTES, Key, MAC_BYTES, Nonce, Region, SCRATCH_BYTES, Tag, TagAt,
};
use evenbeat_core::self_test::self_test;

use crate::rig::{PIPELINE, PROGRAM, Rig, assert_same};

const MAC: u64 = MAC_BYTES as u64;

/// The memory of records of up to some length, and the key and nonce in use.
pub struct Station {
    cell: DeviceAddr,
    scratch: DeviceAddr,
    plain: DeviceAddr,
    sealed: DeviceAddr,
    failures: DeviceAddr,
    pub tag: TagAt,
    key: [u8; 32],
    nonce: Nonce,
}

impl Station {
    pub fn new(rig: &mut Rig<'_>, most: u64) -> Self {
        let mut station = Self {
            cell: rig.device().private_memory(),
            scratch: rig.allocate(SCRATCH_BYTES),
            plain: rig.allocate(most + 64).offset(16),
            sealed: rig.allocate(most + 64).offset(16),
            failures: rig.allocate(8),
            tag: rig.tag(),
            key: [0; 32],
            nonce: [0; 12],
        };
        rig.write(station.tag.word, &station.tag.tag.0.to_le_bytes());
        station.rekey(rig);
        station
    }

    pub fn seal(&self, used: u64, len: u64) -> Builtin {
        let &Self { cell, nonce, scratch, tag: after, plain: from, sealed: to, .. } = self;
        Builtin::Seal { cell, nonce, scratch, after, from, used: used as u32, len: len as u32, to }
    }

    /// Opens to the next tag.
    fn open(&mut self, len: u64) -> Builtin {
        self.tag.tag.0 += 1;
        let &mut Self { cell, nonce, scratch, tag, failures, sealed: from, plain: to, .. } = self;
        Builtin::Open { cell, nonce, scratch, from, len: len as u32, to, tag, failures }
    }

    fn rekey(&mut self, rig: &mut Rig<'_>) {
        (self.key, self.nonce) = (rig.array(), rig.array());
        rig.run(PIPELINE, &Builtin::InstallKey { cell: self.cell, key: Key(self.key) });
    }

    /// Installing a key is slow under emulation, so only some cases get a new one.
    fn vary(&mut self, rig: &mut Rig<'_>, case: usize) {
        self.nonce = rig.array();
        if (case as u64 + 1).is_multiple_of(rig.size.pick(8, 4, 1)) {
            self.rekey(rig);
        }
    }

    /// The record that holds these bytes.
    fn reference(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let cipher = Aes256Gcm::new(&self.key.into());
        cipher.encrypt_in_place(&self.nonce.into(), &[], &mut bytes).unwrap();
        bytes
    }
}

pub fn seal_matches_aes_gcm(rig: &mut Rig<'_>) {
    let mut station = Station::new(rig, rig.size.bytes());
    // A tag that has been overtaken is as good as one that is current.
    station.tag.tag.0 -= 1;
    for (case, len) in lengths(rig).into_iter().enumerate() {
        station.vary(rig, case);
        let used = [len, rig.below(len + 1), rig.length(len)][case % 3];
        let mut plain = rig.scribble(station.plain, len + 16);
        let mut expected = rig.scribble(station.sealed, len + MAC + 16);
        let seal = station.seal(used, len);
        rig.run(Rig::either_queue(case), &seal);
        plain.truncate(len as usize);
        plain[used as usize..].fill(0);
        expected[..(len + MAC) as usize].copy_from_slice(&station.reference(plain));
        rig.expect(station.sealed, &expected, seal);
    }
}

pub fn open_matches_aes_gcm(rig: &mut Rig<'_>) {
    let mut station = Station::new(rig, rig.size.bytes());
    for (case, len) in lengths(rig).into_iter().enumerate() {
        station.vary(rig, case);
        let plain = rig.bytes(len);
        let mut expected = rig.scribble(station.plain, len + 16);
        expected[..len as usize].copy_from_slice(&plain);
        rig.write(station.sealed, &station.reference(plain));
        let queue = Rig::either_queue(case);
        let open = station.open(len);
        rig.submit(queue, &open);
        rig.await_tag(station.tag);
        rig.expect(station.plain, &expected, open);
        rig.finish(queue);
    }
    assert_eq!(rig.read_word(station.failures), 0);
}

pub fn open_counts_forgeries(rig: &mut Rig<'_>) {
    let len = rig.size.bytes() / 4 + 5;
    let mut station = Station::new(rig, len);
    let record = station.reference(rig.bytes(len));
    let Tag(before) = station.tag.tag;
    let mut forgeries = 0;
    let mut expect_refusal = |rig: &mut Rig<'_>, station: &mut Station, record: &[u8], len| {
        rig.write(station.sealed, record);
        rig.run(Rig::either_queue(forgeries), &station.open(len));
        forgeries += 1;
        assert_eq!(rig.read_word(station.failures), forgeries as u64, "forgeries counted");
        assert_eq!(rig.read_word(station.tag.word), before, "the tag after forgery {forgeries}");
    };

    let random: Vec<u64> = (0..rig.size.cases() / 4).map(|_| rig.below(len)).collect();
    for at in [0, len - 1, len, len + 4, len + 8, len + 15].into_iter().chain(random) {
        let mut altered = record.clone();
        altered[at as usize] ^= 1 << rig.below(8);
        expect_refusal(rig, &mut station, &altered, len);
    }
    expect_refusal(rig, &mut station, &record[16..], len - 16);
    station.nonce[11] ^= 1;
    expect_refusal(rig, &mut station, &record, len);

    station.nonce[11] ^= 1;
    rig.run(PIPELINE, &station.open(len));
    assert_eq!(rig.read_word(station.tag.word), station.tag.tag.0, "the true record's tag");
}

pub fn a_cell_keeps_nothing_of_an_old_key(rig: &mut Rig<'_>) {
    let mut station = Station::new(rig, 0);
    let fresh = rig.allocate(KEY_CELL_BYTES);
    station.rekey(rig);
    rig.run(PIPELINE, &Builtin::InstallKey { cell: fresh, key: Key(station.key) });
    let expected = rig.read(fresh, KEY_CELL_BYTES);
    rig.expect(station.cell, &expected, "a cell that has held two keys");
}

pub fn changing_plaintext_seals_to_a_valid_record(rig: &mut Rig<'_>) {
    let len = rig.size.bytes() / 4;
    let station = Station::new(rig, len);
    for _ in 0..rig.size.cases() / 4 {
        for round in 0..8 {
            let to = Region::linear(station.plain, len);
            rig.submit(PROGRAM, &Builtin::Fill { to, pattern: [round; 4] });
            if round == 2 {
                rig.submit(PIPELINE, &station.seal(len, len));
            }
        }
        rig.finish(PIPELINE);
        rig.finish(PROGRAM);
        let mut record = rig.read(station.sealed, len + MAC);
        let cipher = Aes256Gcm::new(&station.key.into());
        cipher.decrypt_in_place(&station.nonce.into(), &[], &mut record).expect("a valid record");
        assert!(record.chunks(8).all(|word| word == [word[0]; 8]), "a torn word");
    }
}

/// On a real GPU this is the longest that a record can be.
pub fn the_longest_record_matches_aes_gcm(rig: &mut Rig<'_>) {
    let len = rig.size.pick(300 << 10, 5 << 20, 1 << 32) - 1;
    rig.setup.arena_bytes = Some((2 * len).next_multiple_of(1 << 20) + (1 << 20));
    let mut station = Station::new(rig, len);
    let used = len - 21;
    let to = Region::linear(station.plain, len);
    rig.submit(PROGRAM, &Builtin::Fill { to, pattern: [7; 4] });
    rig.run(PROGRAM, &station.seal(used, len));
    let mut plain = Vec::with_capacity((len + MAC) as usize);
    plain.resize(used as usize, 7);
    plain.resize(len as usize, 0);
    let end = plain[len as usize - 64..].to_vec();
    let record = station.reference(plain);
    for (at, expected) in (0..).step_by(1 << 28).zip(record.chunks(1 << 28)) {
        assert_same(&rig.read(station.sealed.offset(at), expected.len() as u64), expected, at);
    }
    rig.run(PROGRAM, &station.open(len));
    assert_eq!(rig.read_word(station.tag.word), station.tag.tag.0);
    rig.expect(station.plain.offset(len - 64), &end, "the end of the plaintext");
}

pub fn the_self_test_passes_and_cleans_up(rig: &mut Rig<'_>) {
    self_test(rig.device()).unwrap();
    let private = rig.device().private_memory();
    let len = rig.setup.private_bytes;
    rig.expect(private, &vec![0; len as usize], "the private memory");
}

/// Lengths at the edges of a cipher block and of a block of threads, and then random ones.
fn lengths(rig: &mut Rig<'_>) -> Vec<u64> {
    let most = rig.size.bytes();
    let edges = [0, 1, 15, 16, 17, 4096, 8160, 8176, 8177, 8192, most - 1, most];
    edges.into_iter().chain((0..rig.size.cases()).map(|_| rig.length(most))).collect()
}
