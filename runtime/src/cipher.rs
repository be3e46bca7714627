//! The host's cryptography, from `aws-lc-rs`.

use aws_lc_rs::aead::{self, AES_256_GCM, Aad, LessSafeKey, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};
use evenbeat_core::device::{Key, MAC_BYTES, Nonce};
use evenbeat_core::keys::Cipher;

/// AES-256-GCM and HKDF-SHA-256 on the CPU.
pub struct HostCipher(LessSafeKey);

impl Cipher for HostCipher {
    fn derive(secret: &Key, label: &[u8]) -> Key {
        let mut key = Key([0; 32]);
        let labels = [label];
        let secret = Prk::new_less_safe(HKDF_SHA256, &secret.0);
        let derived =
            secret.expand(&labels, &AES_256_GCM).and_then(|output| output.fill(&mut key.0));
        derived.expect("HKDF can give 32 bytes");
        key
    }

    fn new(key: &Key) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("the key has 32 bytes")))
    }

    fn seal(&self, nonce: Nonce, associated: &[u8], data: &mut [u8]) -> [u8; MAC_BYTES] {
        let nonce = aead::Nonce::assume_unique_for_key(nonce);
        let mac = self.0.seal_in_place_separate_tag(nonce, Aad::from(associated), data);
        mac.expect("a record is within GCM's limit")
            .as_ref()
            .try_into()
            .expect("GCM's MAC has 16 bytes")
    }

    fn open(
        &self,
        nonce: Nonce,
        associated: &[u8],
        data: &mut [u8],
        mac: &[u8; MAC_BYTES],
    ) -> bool {
        let nonce = aead::Nonce::assume_unique_for_key(nonce);
        self.0.open_in_place_separate_tag(nonce, Aad::from(associated), mac, data).is_ok()
    }
}

/// Bytes from the system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random generator");
    bytes
}

#[cfg(test)]
mod tests {
    use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
    use rand_xoshiro::Xoshiro256PlusPlus;
    use rand_xoshiro::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_aes_gcm() {
        for seed in 0..200 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let associated_len = rng.next_u32() % 100;
            let len = rng.next_u32() % 5000;
            let mut bytes = |len| (0..len).map(|_| rng.next_u32() as u8).collect::<Vec<_>>();
            let key = Key(bytes(32).try_into().unwrap());
            let nonce: Nonce = bytes(12).try_into().unwrap();
            let associated = bytes(associated_len);
            let plain = bytes(len);
            let mut ours = plain.clone();
            let mut theirs = plain.clone();
            let cipher = HostCipher::new(&key);
            let mut mac = cipher.seal(nonce, &associated, &mut ours);
            let expected = Aes256Gcm::new(&key.0.into()).encrypt_in_place_detached(
                &nonce.into(),
                &associated,
                &mut theirs,
            );
            assert_eq!((&ours, &mac[..]), (&theirs, &expected.unwrap()[..]), "seed {seed}");
            assert!(
                cipher.open(nonce, &associated, &mut ours, &mac) && ours == plain,
                "seed {seed}"
            );
            mac[seed as usize % 16] ^= 1;
            assert!(!cipher.open(nonce, &associated, &mut theirs, &mac), "seed {seed}");
        }
    }

    /// The first test case of RFC 5869, from its pseudorandom key on.
    #[test]
    fn derives_as_hkdf_expand() {
        let secret =
            hex::decode("077709362c2e32df0ddc3f0dc47bba6390b6c73bb50f9c3122ec844ad7c2b3e5")
                .unwrap();
        let key = HostCipher::derive(
            &Key(secret.try_into().unwrap()),
            &hex::decode("f0f1f2f3f4f5f6f7f8f9").unwrap(),
        );
        assert_eq!(
            hex::encode(key.0),
            "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"
        );
    }
}
