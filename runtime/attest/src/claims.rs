//! What verified evidence proves.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use serde::Deserialize;

use crate::certificates::Roots;

/// What a server has proved in one handshake.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claims {
    /// Of its VM.
    pub cpu: CpuClaims,
    /// Of each GPU.
    pub gpus: Vec<GpuClaims>,
    /// On whose word.
    pub roots: Roots,
}

impl Claims {
    /// Names what the VM booted, and on whose word. It leaves out the firmware, which is updated beneath it.
    pub fn image(&self) -> Vec<u8> {
        let measured = match &self.cpu {
            CpuClaims::Snp(snp) => snp.measurement.to_vec(),
            CpuClaims::Tdx(tdx) => {
                [&tdx.measurement[..], tdx.registers[..3].as_flattened()].concat()
            }
        };
        [&[u8::from(self.roots == Roots::Vendors)][..], &measured].concat()
    }
}

/// A confidential VM that is not in debug mode.
#[derive(Clone, Debug)]
pub enum CpuClaims {
    /// On AMD SEV-SNP.
    Snp(SnpClaims),
    /// On Intel TDX.
    Tdx(Box<TdxClaims>),
}

/// A VM on AMD SEV-SNP.
#[derive(Clone, Debug)]
pub struct SnpClaims {
    /// The hash of its memory at launch.
    pub measurement: [u8; 48],
    /// The oldest that it has run on, or can be taken back to.
    pub firmware: SnpFirmware,
}

/// The security version of each part of AMD's firmware. One that is left out is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SnpFirmware {
    fmc: u8,
    bootloader: u8,
    tee: u8,
    snp: u8,
    microcode: u8,
}

/// A VM on Intel TDX, whose firmware Intel rates as up to date.
#[derive(Clone, Debug)]
pub struct TdxClaims {
    /// MRTD, the hash of its memory at launch. That is usually its firmware alone.
    pub measurement: [u8; 48],
    /// RTMR 0 to 3, which have all that it has measured since.
    pub registers: [[u8; 48]; 4],
    /// TEE_TCB_SVN, the security versions of the TDX module and its loader.
    pub svn: [u8; 16],
    /// The TCB evaluation data number of the tables that rated it.
    pub evaluation: u32,
}

/// A Hopper GPU in confidential mode.
#[derive(Clone, Debug)]
pub struct GpuClaims {
    /// The version of its driver's firmware.
    pub driver: Version,
    /// That of its VBIOS.
    pub vbios: Version,
    /// The hash in each block of its report.
    pub measurements: BTreeMap<u8, [u8; 48]>,
}

/// Numbers with dots between them. They are read as hexadecimal, which keeps decimal ones in order too.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Version {
    text: String,
    numbers: Vec<u32>,
}

impl SnpFirmware {
    pub(crate) fn parts(self) -> [u8; 5] {
        [self.fmc, self.bootloader, self.tee, self.snp, self.microcode]
    }

    pub(crate) fn oldest(self, other: Self) -> Self {
        std::array::from_fn(|part| self.parts()[part].min(other.parts()[part])).into()
    }
}

impl From<[u8; 5]> for SnpFirmware {
    fn from([fmc, bootloader, tee, snp, microcode]: [u8; 5]) -> Self {
        Self { fmc, bootloader, tee, snp, microcode }
    }
}

/// As a policy has it.
impl Display for SnpFirmware {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        write!(out, "{{ fmc = {fmc}, bootloader = {bootloader}, tee = {tee}, ")?;
        write!(out, "snp = {snp}, microcode = {microcode} }}")
    }
}

impl Version {
    pub(crate) fn of_bytes(bytes: &[u8]) -> Self {
        let parts: Vec<_> = bytes.iter().map(|byte| format!("{byte:02X}")).collect();
        Self { text: parts.join("."), numbers: bytes.iter().map(|&byte| byte.into()).collect() }
    }

    pub(crate) fn reaches(&self, least: &Self) -> bool {
        self.numbers >= least.numbers
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let number = |part| u32::from_str_radix(part, 16).ok();
        let numbers = text.split('.').map(number).collect::<Option<_>>();
        let numbers = numbers.ok_or("expected a version, such as \"580.65.06\"")?;
        Ok(Self { text: text.into(), numbers })
    }
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}
