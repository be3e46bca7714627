//! Issues certificates and revocation lists under the test root.

use std::sync::LazyLock;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair};
use x509_cert::der::asn1::{AnyRef, ObjectIdentifier as Oid};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Encode, Tag, TagNumber, pem};
use x509_cert::ext::pkix::{BasicConstraints, CrlDistributionPoints};
use x509_cert::name::Name;

use crate::certificates::{ECDSA_SHA256, ECDSA_SHA384};

const SINCE: &[u8] = b"20250101000000Z";
const FOR_EVER: &[u8] = b"99991231235959Z";

/// A key with its chain. Every key's secret is a byte repeated, which is also its serial number.
#[derive(Clone)]
pub(crate) struct Holder {
    name: &'static str,
    pub(crate) serial: u8,
    curve: Curve,
    pub(crate) chain: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(crate) enum Curve {
    P256,
    P384,
}

/// The test root's public key.
pub(crate) fn root_key() -> &'static [u8] {
    static KEY: LazyLock<Vec<u8>> = LazyLock::new(|| Holder::ROOT.public_key());
    &KEY
}

impl Holder {
    const ROOT: Self = Self::new("evenbeat test root", 1, Curve::P384);

    pub(crate) const fn new(name: &'static str, serial: u8, curve: Curve) -> Self {
        Self { name, serial, curve, chain: Vec::new() }
    }

    pub(crate) fn root() -> Self {
        Self::ROOT.issue(Self::ROOT, &[authority()])
    }

    pub(crate) fn issue(&self, subject: Self, extensions: &[Vec<u8>]) -> Self {
        let key = subject.key(false).public_key().as_der().expect("a key has an encoding");
        let certificate = self.signed(&[
            tagged(0, &der(&2_u8)),
            der(&subject.serial),
            self.algorithm(),
            self.name(),
            sequence(&[time(SINCE), time(FOR_EVER)]),
            subject.name(),
            key.as_ref().to_vec(),
            tagged(3, &sequence(extensions)),
        ]);
        let pem = pem::encode_string("CERTIFICATE", pem::LineEnding::LF, &certificate);
        let pem = pem.expect("a certificate is small");
        Self { chain: [pem.as_bytes(), &self.chain].concat(), ..subject }
    }

    /// A list that revokes these serial numbers, and is current until a time.
    pub(crate) fn list(&self, revoked: &[u8], until: Option<&[u8]>) -> Vec<u8> {
        let entries = revoked.iter().map(|serial| sequence(&[der(serial), time(SINCE)]));
        let entries: Vec<_> = entries.collect();
        self.signed(&[
            der(&1_u8),
            self.algorithm(),
            self.name(),
            time(SINCE),
            time(until.unwrap_or(FOR_EVER)),
            if entries.is_empty() { Vec::new() } else { sequence(&entries) },
        ])
    }

    pub(crate) fn public_key(&self) -> Vec<u8> {
        self.key(false).public_key().as_ref().to_vec()
    }

    /// As two big-endian numbers.
    pub(crate) fn sign(&self, bytes: &[u8]) -> Vec<u8> {
        sign(&self.key(false), bytes)
    }

    fn signed(&self, fields: &[Vec<u8>]) -> Vec<u8> {
        let fields = sequence(fields);
        let bits = [vec![0], sign(&self.key(true), &fields)].concat();
        sequence(&[fields, self.algorithm(), any(Tag::BitString, &bits)])
    }

    fn key(&self, signs_in_der: bool) -> EcdsaKeyPair {
        let (len, curve) = match self.curve {
            Curve::P256 => (32, "1.2.840.10045.3.1.7"),
            Curve::P384 => (48, "1.3.132.0.34"),
        };
        let algorithm = match (self.curve, signs_in_der) {
            (Curve::P256, true) => &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
            (Curve::P256, false) => &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
            (Curve::P384, true) => &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
            (Curve::P384, false) => &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
        };
        let secret = octets(&vec![self.serial; len]);
        let key = sequence(&[der(&1_u8), secret, tagged(0, &der(&Oid::new_unwrap(curve)))]);
        EcdsaKeyPair::from_private_key_der(algorithm, &key).expect("the secret is in range")
    }

    fn algorithm(&self) -> Vec<u8> {
        sequence(&[der(match self.curve {
            Curve::P256 => &ECDSA_SHA256,
            Curve::P384 => &ECDSA_SHA384,
        })])
    }

    fn name(&self) -> Vec<u8> {
        der(&format!("CN={}", self.name).parse::<Name>().expect("the names are plain"))
    }
}

/// The extension of one that may issue certificates.
pub(crate) fn authority() -> Vec<u8> {
    extension(BasicConstraints::OID, &sequence(&[der(&true)]))
}

/// The extension of one whose issuer keeps a revocation list.
pub(crate) fn listed() -> Vec<u8> {
    extension(CrlDistributionPoints::OID, &sequence(&[]))
}

pub(crate) fn extension(id: Oid, value: &[u8]) -> Vec<u8> {
    sequence(&[der(&id), octets(value)])
}

pub(crate) fn der(value: &impl Encode) -> Vec<u8> {
    value.to_der().expect("these values are small")
}

pub(crate) fn sequence(parts: &[Vec<u8>]) -> Vec<u8> {
    any(Tag::Sequence, &parts.concat())
}

pub(crate) fn octets(bytes: &[u8]) -> Vec<u8> {
    any(Tag::OctetString, bytes)
}

fn time(text: &[u8]) -> Vec<u8> {
    any(Tag::GeneralizedTime, text)
}

fn tagged(number: u32, bytes: &[u8]) -> Vec<u8> {
    any(Tag::ContextSpecific { constructed: true, number: TagNumber(number) }, bytes)
}

fn any(tag: Tag, bytes: &[u8]) -> Vec<u8> {
    der(&AnyRef::new(tag, bytes).expect("these values are small"))
}

fn sign(key: &EcdsaKeyPair, bytes: &[u8]) -> Vec<u8> {
    key.sign(&SystemRandom::new(), bytes).expect("the key is valid").as_ref().to_vec()
}
