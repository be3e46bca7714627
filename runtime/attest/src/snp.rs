//! AMD SEV-SNP's attestation report, as the SEV-SNP firmware ABI lays it out.

use aws_lc_rs::signature::ECDSA_P384_SHA384_FIXED;
use x509_cert::der::Decode;
use x509_cert::der::asn1::ObjectIdentifier as Oid;

use crate::certificates::{Certificate, Trust, Vendor, require_signature};
use crate::claims::{SnpClaims, SnpFirmware};
use crate::error::{Check, Result};
use crate::evidence::require_binding;
use crate::reader::field;

pub(crate) const BYTES: usize = 0x4a0;
pub(crate) const VERSION: usize = 0;
pub(crate) const POLICY: usize = 0x08;
pub(crate) const PRIVILEGE: usize = 0x30;
pub(crate) const ALGORITHM: usize = 0x34;
pub(crate) const KEY_INFO: usize = 0x48;
pub(crate) const DATA: usize = 0x50;
pub(crate) const MEASUREMENT: usize = 0x90;
pub(crate) const CHIP: usize = 0x1a0;
/// The firmware's versions: as certified, running, committed, and at the VM's launch.
pub(crate) const FIRMWARE: [usize; 4] = [0x180, 0x38, 0x1e0, 0x1f0];
/// All before it is signed. It has two little-endian numbers of `NUMBER_BYTES`.
pub(crate) const SIGNATURE: usize = 0x2a0;
pub(crate) const NUMBER_BYTES: usize = 72;

pub(crate) const MAY_MIGRATE: u64 = 1 << 18;
pub(crate) const MAY_DEBUG: u64 = 1 << 19;

// The extensions of a VCEK.
pub(crate) const BOOTLOADER: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.1");
pub(crate) const TEE: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.2");
pub(crate) const SNP: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.3");
pub(crate) const MICROCODE: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.8");
pub(crate) const CHIP_ID: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.4");
/// Only Turin has this.
const FMC: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.9");

pub(crate) fn verify(
    report: &[u8],
    chain: &[u8],
    data: &[u8; 64],
    trust: &Trust,
) -> Result<SnpClaims> {
    let word = |offset| field(report, offset).map(u32::from_le_bytes);
    let is_known =
        report.len() == BYTES && (2..=5).contains(&word(VERSION)?) && word(ALGORITHM)? == 1;
    Check::Format.require(is_known, "it is not an SEV-SNP report of version 2 to 5")?;
    let is_by_chip = word(KEY_INFO)? >> 2 & 7 == 0;
    Check::Format.require(is_by_chip, "only a VCEK's signature is supported, and not a VLEK's")?;
    let vcek = trust.leaf(chain, Vendor::Amd, 3)?;
    let signed = &report[..SIGNATURE];
    let signature = signature(report)?;
    require_signature(&ECDSA_P384_SHA384_FIXED, vcek.key(), signed, &signature, "its report")?;
    require_binding(&field::<64>(report, DATA)?, data)?;

    let policy = u64::from_le_bytes(field(report, POLICY)?);
    Check::Mode.require(policy & MAY_DEBUG == 0, "the VM is in debug mode")?;
    Check::Mode.require(policy & MAY_MIGRATE == 0, "the VM allows a migration agent")?;
    // The host may ask for reports too, and so may less trusted levels of the VM.
    Check::Mode.require(word(PRIVILEGE)? == 0, "the report was not asked for at VMPL 0")?;
    Ok(SnpClaims { measurement: field(report, MEASUREMENT)?, firmware: firmware(report, &vcek)? })
}

/// As two big-endian numbers.
fn signature(report: &[u8]) -> Result<Vec<u8>> {
    let mut both = Vec::new();
    for offset in [SIGNATURE, SIGNATURE + NUMBER_BYTES] {
        let number = field::<NUMBER_BYTES>(report, offset)?;
        Check::Signature.require(number[48..] == [0; 24], "its signature is out of range")?;
        both.extend(number[..48].iter().rev());
    }
    Ok(both)
}

/// The oldest of each part that the VM has run on, or can be taken back to.
fn firmware(report: &[u8], vcek: &Certificate) -> Result<SnpFirmware> {
    let is_turin = vcek.extension(FMC).is_some();
    let at = |offset| {
        field::<8>(report, offset).map(|it| match is_turin {
            true => SnpFirmware::from([it[0], it[1], it[2], it[3], it[7]]),
            false => SnpFirmware::from([0, it[0], it[1], it[6], it[7]]),
        })
    };
    // Old firmware that has been broken could claim any version. Only its key's certificate is proof.
    let number = |id| vcek.extension(id).and_then(|der| u8::from_der(der).ok());
    let fmc = if is_turin { number(FMC) } else { Some(0) };
    let certified = [fmc, number(BOOTLOADER), number(TEE), number(SNP), number(MICROCODE)];
    let reported = at(FIRMWARE[0])?;
    let is_same = certified == reported.parts().map(Some);
    Check::Certificate.require(is_same, "the VCEK is for other firmware than the report's")?;
    let chip = field::<64>(report, CHIP)?;
    let is_masked = chip == [0; 64];
    let is_same = vcek.extension(CHIP_ID).is_some_and(|id| is_masked || chip.starts_with(id));
    Check::Certificate.require(is_same, "the VCEK is for another chip")?;
    FIRMWARE.into_iter().try_fold(reported, |oldest, offset| Ok(oldest.oldest(at(offset)?)))
}
