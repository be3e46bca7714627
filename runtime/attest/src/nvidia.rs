//! An NVIDIA Hopper GPU's report: SPDM 1.1's request for all measurements, and the response, which ends
//! with a signature of both.

use std::collections::BTreeMap;

use aws_lc_rs::signature::ECDSA_P384_SHA384_FIXED;
use x509_cert::der::asn1::ObjectIdentifier as Oid;

use crate::certificates::{Trust, Vendor, read_chain, require_signature};
use crate::claims::{GpuClaims, Version};
use crate::error::{Check, Result};
use crate::evidence::require_binding;
use crate::reader::{Reader, field};

/// GET_MEASUREMENTS, signed, of every block.
pub(crate) const REQUEST: [u8; 4] = [0x11, 0xe0, 0x01, 0xff];
pub(crate) const RESPONSE: [u8; 2] = [0x11, 0x60];
/// The leaf's extension that ends with the hash of the firmware that holds its key.
pub(crate) const FIRMWARE_ID: Oid = Oid::new_unwrap("2.23.133.5.4.1");

// NVIDIA's own fields in the response.
pub(crate) const DRIVER: usize = 3;
pub(crate) const VBIOS: usize = 6;
pub(crate) const FIRMWARE: usize = 20;
const PROTECTED_PCIE: usize = 21;
pub(crate) const FEATURE: usize = 36;
const DISABLED: u8 = 0x55;

struct Report<'a> {
    nonce: &'a [u8],
    measurements: BTreeMap<u8, [u8; 48]>,
    fields: BTreeMap<usize, &'a [u8]>,
    signed: &'a [u8],
    signature: &'a [u8],
}

pub(crate) fn verify(
    report: &[u8],
    chain: &[u8],
    nonce: &[u8; 32],
    trust: &Trust,
) -> Result<GpuClaims> {
    let Report { nonce: signed_nonce, measurements, fields, signed, signature } =
        Report::parse(report)?;
    let leaf = trust.leaf(chain, Vendor::Nvidia, 5)?;
    // The same root certifies switches, and GPUs whose reports differ.
    let name = leaf.name();
    let otherwise = format_args!("only Hopper (GH100) is supported, and it is {name}");
    Check::Format.require(name.starts_with("\"GH100 "), otherwise)?;
    require_signature(&ECDSA_P384_SHA384_FIXED, leaf.key(), signed, signature, "its report")?;
    require_binding(signed_nonce, nonce)?;

    let lacks = |what| Check::Format.fails(format_args!("its report does not give {what}"));
    let get = |kind, what| fields.get(&kind).copied().ok_or_else(|| lacks(what));
    let firmware = field::<48>(get(FIRMWARE, "its firmware")?, 0)?;
    let is_same = leaf.extension(FIRMWARE_ID).is_some_and(|id| id.ends_with(&firmware));
    Check::Certificate.require(is_same, "its certificate is for other firmware")?;
    // Newer drivers say how GPUs are passed through. With protected PCIe, NVLink is in plaintext.
    let is_sealed = fields.get(&FEATURE).is_none_or(|it| matches!(it, [0 | 1, 0]))
        && fields.get(&PROTECTED_PCIE).is_none_or(|it| *it == [DISABLED]);
    Check::Mode.require(is_sealed, "it is in protected PCIe mode, or one that is unknown")?;
    let driver = String::from_utf8_lossy(get(DRIVER, "its driver")?);
    let driver = driver.trim_end_matches('\0').parse().map_err(|_| lacks("its driver"))?;
    let [d, c, b, a, e] = field(get(VBIOS, "its VBIOS")?, 0)?;
    Ok(GpuClaims { driver, vbios: Version::of_bytes(&[a, b, c, d, e]), measurements })
}

/// Holds a report to an earlier one, and to the key at the head of that one's chain.
pub(crate) fn confirm(
    report: &[u8],
    nonce: &[u8; 32],
    (earlier, chain): (&[u8], &[u8]),
) -> Result<()> {
    let Report { nonce: signed_nonce, measurements, fields, signed, signature } =
        Report::parse(report)?;
    let earlier = Report::parse(earlier)?;
    let chain = read_chain(chain)?;
    let leaf = chain.first().ok_or_else(|| Check::Certificate.fails("it has no certificate"))?;
    require_signature(&ECDSA_P384_SHA384_FIXED, leaf.key(), signed, signature, "its report")?;
    require_binding(signed_nonce, nonce)?;
    let checked = [DRIVER, VBIOS, FIRMWARE, PROTECTED_PCIE, FEATURE];
    let is_same = measurements == earlier.measurements
        && checked.iter().all(|kind| fields.get(kind) == earlier.fields.get(kind));
    Check::Measurement.require(is_same, "its firmware or its mode has changed")
}

impl<'a> Report<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let require = |holds| Check::Format.require(holds, "it is not a report of SPDM 1.1");
        let mut report = Reader(bytes);
        require(report.array()? == REQUEST)?;
        let nonce = report.take(32)?;
        let _slot = report.take(1)?;
        require(report.take(4)?.starts_with(&RESPONSE))?;
        let count = report.number::<1>()?;
        let mut blocks = Reader(report.counted::<3>()?);
        let mut measurements = BTreeMap::new();
        for _ in 0..count {
            let [index, specification] = blocks.array()?;
            let mut block = Reader(blocks.counted::<2>()?);
            let _kind = block.take(1)?;
            let value = block.counted::<2>()?;
            require(specification == 1 && value.len() == 48 && block.0.is_empty())?;
            require(measurements.insert(index, field(value, 0)?).is_none())?;
        }
        let _its_own_nonce = report.take(32)?;
        let mut opaque = Reader(report.counted::<2>()?);
        let mut fields = BTreeMap::new();
        while !opaque.0.is_empty() {
            require(fields.insert(opaque.number::<2>()?, opaque.counted::<2>()?).is_none())?;
        }
        let signed = &bytes[..bytes.len() - report.0.len()];
        let signature = report.take(96)?;
        require(blocks.0.is_empty() && report.0.iter().all(|&padding| padding == 0))?;
        Ok(Self { nonce, measurements, fields, signed, signature })
    }
}
