//! Intel TDX's quote, of version 4 or 5.
//!
//! The platform's key (PCK) signs a report of the quoting enclave, that report names the enclave's
//! key, and that key signs the VM's report.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::ECDSA_P256_SHA256_FIXED;

use crate::certificates::{Trust, Vendor, require_signature};
use crate::claims::TdxClaims;
use crate::error::{Check, Result};
use crate::evidence::require_binding;
use crate::intel::{Platform, Tables};
use crate::reader::{Reader, field};

/// What follows the version: an ECDSA key on P-256, and TDX.
pub(crate) const KIND: [u8; 6] = [2, 0, 0x81, 0, 0, 0];
pub(crate) const INTEL: [u8; 16] = 0x939a_7233_f79c_4ca9_940a_0db3_957f_0607_u128.to_be_bytes();

// The VM's report.
pub(crate) const BODY_BYTES: usize = 584;
pub(crate) const SVN: usize = 0;
const MODULE_SIGNER: usize = 64;
const MODULE_ATTRIBUTES: usize = 112;
pub(crate) const ATTRIBUTES: usize = 120;
pub(crate) const MEASUREMENT: usize = 136;
pub(crate) const REGISTERS: usize = 328;
pub(crate) const DATA: usize = 520;
// TDX 1.5 adds these.
const LONG_BODY_BYTES: usize = 648;
const PRESENT_SVN: usize = 584;
const SERVICE_VM: usize = 600;

pub(crate) const DEBUG: u64 = 1;
/// Without it, the host can raise exceptions in the VM at places of its choice.
pub(crate) const SEPT_VE_DISABLE: u64 = 1 << 28;
/// LASS, PKS, Key Locker and the VM's own performance counters.
const HARMLESS: u64 = 1 << 27 | 1 << 30 | 1 << 31 | 1 << 63;

pub(crate) const ENCLAVE_BYTES: usize = 384;
pub(crate) const ENCLAVE_DATA: usize = 320;

struct Quote<'a> {
    signed: &'a [u8],
    body: &'a [u8],
    signature: &'a [u8],
    key: &'a [u8],
    enclave: &'a [u8],
    enclave_signature: &'a [u8],
    /// Hashed after the key.
    salt: &'a [u8],
    chain: &'a [u8],
}

pub(crate) fn verify(
    quote: &[u8],
    tables: &Tables,
    data: &[u8; 64],
    trust: &Trust,
) -> Result<TdxClaims> {
    let quote = Quote::parse(quote)?;
    let platform = quote.check_signatures(trust)?;
    let body = quote.body;
    require_binding(&field::<64>(body, DATA)?, data)?;

    let attributes = u64::from_le_bytes(field(body, ATTRIBUTES)?);
    Check::Mode.require(attributes & DEBUG == 0, "the VM is in debug mode")?;
    let otherwise = format_args!("the VM's attributes, {attributes:#x}, leave it open to its host");
    Check::Mode.require(attributes & !HARMLESS == SEPT_VE_DISABLE, otherwise)?;

    tables.check_enclave(quote.enclave)?;
    let module = (field(body, MODULE_SIGNER)?, field(body, MODULE_ATTRIBUTES)?);
    let svn = field(body, SVN)?;
    tables.check_platform(&platform, svn, module)?;
    if body.len() == LONG_BODY_BYTES {
        tables.check_platform(&platform, field(body, PRESENT_SVN)?, module)?;
        let is_alone = field(body, SERVICE_VM)? == [0; 48];
        Check::Mode.require(is_alone, "the VM is bound to a service VM")?;
    }
    let register = |index: usize| field(body, REGISTERS + 48 * index);
    Ok(TdxClaims {
        measurement: field(body, MEASUREMENT)?,
        registers: [register(0)?, register(1)?, register(2)?, register(3)?],
        svn,
        evaluation: tables.evaluation(),
    })
}

impl<'a> Quote<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let unknown = || Check::Format.fails("it is not Intel's quote of a TDX 1.0 or 1.5 report");
        let mut quote = Reader(bytes);
        let version = quote.number::<2>()?;
        let header = quote.take(46)?;
        if field(header, 0)? != KIND || field(header, 10)? != INTEL {
            return Err(unknown());
        }
        let body = match version {
            4 => quote.take(BODY_BYTES)?,
            5 => match (quote.number::<2>()?, quote.counted::<4>()?) {
                (2, body) if body.len() == BODY_BYTES => body,
                (3, body) if body.len() == LONG_BODY_BYTES => body,
                _ => return Err(unknown()),
            },
            _ => return Err(unknown()),
        };
        let signed = &bytes[..bytes.len() - quote.0.len()];
        let part = |outer: &mut Reader<'a>, kind| {
            let is_expected = outer.number::<2>()? == kind;
            Check::Format.require(is_expected, "the quote does not have its PCK's chain")?;
            outer.counted::<4>()
        };
        let mut proof = Reader(quote.counted::<4>()?);
        let signature = proof.take(64)?;
        let key = proof.take(64)?;
        let mut proof = Reader(part(&mut proof, 6)?);
        let enclave = proof.take(ENCLAVE_BYTES)?;
        let enclave_signature = proof.take(64)?;
        let salt = proof.counted::<2>()?;
        let chain = part(&mut proof, 5)?;
        Ok(Self { signed, body, signature, key, enclave, enclave_signature, salt, chain })
    }

    fn check_signatures(&self, trust: &Trust) -> Result<Platform> {
        let algorithm = &ECDSA_P256_SHA256_FIXED;
        let pck = trust.leaf(self.chain, Vendor::Intel, 3)?;
        let what = "the quoting enclave's report";
        require_signature(algorithm, pck.key(), self.enclave, self.enclave_signature, what)?;
        let hash = digest(&SHA256, &[self.key, self.salt].concat());
        let is_named = field::<32>(self.enclave, ENCLAVE_DATA)? == hash.as_ref();
        Check::Signature.require(is_named, "the quote's key is not the quoting enclave's")?;
        let key = [&[4], self.key].concat();
        require_signature(algorithm, &key, self.signed, self.signature, "its quote")?;
        Platform::of(&pck)
    }
}
