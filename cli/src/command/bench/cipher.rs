//! Checks and times the GPU's AES-256-GCM.

use std::time::Duration;

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use anyhow::{Result, ensure};
use evenbeat_core::device::{
    Builtin, KEY_CELL_BYTES, Key, MAC_BYTES, Nonce, Queue, SCRATCH_BYTES, Tag, TagAt,
};
use evenbeat_core::keys::Cipher;
use evenbeat_core::self_test::time_cipher;
use evenbeat_graph_workload::Runner;
use evenbeat_runtime::{HostCipher, random};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::native::{Native, QUEUE};
use super::table::{Figure, Unit};
use super::work::timed;

const TRIALS: u32 = 200;
const LONGEST_BITS: u32 = 21;

/// Seals and opens with random keys and lengths, against another implementation. Returns how often.
pub fn check(gpu: &Native) -> Result<u32> {
    let cell = gpu.zeros::<u8>(KEY_CELL_BYTES as usize)?;
    let scratch = gpu.zeros::<u8>(SCRATCH_BYTES as usize)?;
    let cell = cell.addr();
    let scratch = scratch.addr();
    let seed = u64::from_le_bytes(random());
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    for trial in 0..TRIALS {
        let len = rng.next_u32() % (2 << (trial % LONGEST_BITS));
        let mut key = [0; 32];
        let mut nonce = Nonce::default();
        let mut plain = vec![0; len as usize];
        [&mut key[..], &mut nonce, &mut plain].into_iter().for_each(|bytes| rng.fill_bytes(bytes));
        let mut sealed = plain.clone();
        ensure!(
            Aes256Gcm::new(&key.into()).encrypt_in_place(&nonce.into(), &[], &mut sealed).is_ok()
        );

        let from = gpu.upload(&plain)?;
        let to = gpu.zeros::<u8>(len as usize + MAC_BYTES)?;
        let theirs = gpu.upload(&sealed)?;
        let opened = gpu.zeros::<u8>(len as usize)?;
        let words = gpu.zeros::<u64>(2)?;
        let tag = TagAt { word: words.addr(), tag: Tag(1) };
        let failures = words.addr().offset(8);
        for kernel in [
            Builtin::InstallKey { cell, key: Key(key) },
            Builtin::Open {
                cell,
                nonce,
                scratch,
                from: theirs.addr(),
                used: len,
                len,
                to: opened.addr(),
                tag,
                failures,
            },
            Builtin::Seal {
                cell,
                nonce,
                scratch,
                after: tag,
                from: from.addr(),
                used: len,
                len,
                to: to.addr(),
            },
        ] {
            gpu.device().builtin(QUEUE, &kernel)?;
        }
        let agrees = gpu.download::<u8>(&to)? == sealed && gpu.download::<u8>(&opened)? == plain;
        ensure!(
            agrees && gpu.download::<u64>(&words)? == [1, 0],
            "the GPU's cipher is wrong on {len} bytes (seed {seed})"
        );
    }
    Ok(TRIALS)
}

/// The time of a record on the GPU, beside that of the host's cipher on one core. If the GPU has
/// reserved units, it is the time on those, times their number.
pub fn measure(gpu: &Native, len: u32) -> Result<Vec<(Figure, Duration)>> {
    let (queue, units, place) = match gpu.info().reserved_units {
        0 => (QUEUE, 1, "the whole GPU"),
        units => (Queue::Pipeline(0), units, "each reserved unit"),
    };
    let ours = time_cipher(&mut **gpu.device(), queue, len)?;
    let cipher = HostCipher::new(&Key(random()));
    let nonce = random();
    let mut data = vec![1; len as usize];
    let (mac, seal) = timed(|| Ok(cipher.seal(nonce, &[], &mut data)))?;
    let (intact, open) = timed(|| Ok(cipher.open(nonce, &[], &mut data, &mac)))?;
    ensure!(intact, "the host's cipher is wrong");
    let row = |verb, time, ours| {
        let name = format!("{verb} {}: one CPU core, and {place}", bytesize::ByteSize(len.into()));
        (Figure { name, time, unit: Unit::Bytes(len.into()) }, ours * units)
    };
    Ok(vec![row("seal", seal, ours.seal), row("open", open, ours.open)])
}
