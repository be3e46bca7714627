//! What a server sends, and how it is bound to one handshake.

use std::time::Duration;

use aws_lc_rs::digest::{self, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::certificates::{Roots, Trust};
use crate::claims::{Claims, CpuClaims, GpuClaims};
use crate::error::{Check, Result};
use crate::{nvidia, snp, tdx};

/// The most that a server's evidence may take, encoded.
pub const EVIDENCE_BYTES: usize = 2 << 20;

/// A value that only the two ends of one handshake have, and only if they agree on its terms.
#[derive(Clone, Copy)]
pub struct Challenge(pub [u8; 32]);

/// All that a client needs to verify a server offline. None of it is trusted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    /// The CPU's.
    pub cpu: CpuEvidence,
    /// That of each of the session's GPUs, in order.
    pub gpus: Vec<GpuEvidence>,
    /// The vendors' lists of revoked certificates, in DER.
    pub revocations: Vec<Vec<u8>>,
}

/// A confidential VM's evidence. Chains are in PEM, from the leaf to the root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CpuEvidence {
    /// From AMD SEV-SNP.
    Snp {
        /// The attestation report.
        report: Vec<u8>,
        /// The VCEK, the ASK and the ARK.
        chain: Vec<u8>,
    },
    /// From Intel TDX.
    Tdx {
        /// The quote, which has its own chain.
        quote: Vec<u8>,
        /// Intel's TCB Info for the platform, in JSON with its signature.
        tcb_info: Vec<u8>,
        /// Intel's QE Identity, likewise.
        qe_identity: Vec<u8>,
        /// The chain that signs those two.
        chain: Vec<u8>,
    },
}

/// An NVIDIA GPU's evidence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuEvidence {
    /// What the driver says. The GPU does not sign it, so it is as good as the image that the CPU measured.
    pub mode: GpuMode,
    /// An SPDM request for measurements, and the signed response.
    pub report: Vec<u8>,
    /// In PEM, from the leaf to the root.
    pub chain: Vec<u8>,
}

/// The setting of a GPU's confidential mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuMode {
    /// The host can read its memory.
    Off,
    /// It is on, but open to debuggers and profilers.
    Debug,
    /// It is on.
    On,
}

impl Challenge {
    /// What the GPU at this place in the session must sign.
    pub fn gpu_nonce(&self, place: usize) -> [u8; 32] {
        hash(&SHA256, &("evenbeat gpu nonce", self.0, place))
    }

    /// What the CPU must sign.
    pub fn report_data(&self, gpus: &[GpuEvidence]) -> [u8; 64] {
        hash(&SHA512, &("evenbeat report data", self.0, gpus))
    }
}

impl Evidence {
    /// As it travels.
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Reads what [`encode`](Self::encode) gives.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Check::Format.require(bytes.len() <= EVIDENCE_BYTES, "the evidence is over 2 MiB")?;
        postcard::from_bytes(bytes).map_err(|error| Check::Format.fails(error))
    }

    /// Makes every check that needs no policy, for a number of GPUs. `now` counts from 1970.
    pub fn verify(
        &self,
        challenge: &Challenge,
        gpus: usize,
        roots: Roots,
        now: Duration,
    ) -> Result<Claims> {
        let found = self.gpus.len();
        let otherwise = format_args!("it has evidence of {found} GPUs, and not of {gpus}");
        Check::Format.require(found == gpus && found > 0, otherwise)?;
        let trust = Trust::new(roots, &self.revocations, now)?;
        let data = challenge.report_data(&self.gpus);
        let cpu = self.cpu.verify(&data, &trust).map_err(|why| why.of("the CPU"))?;
        let verify = |(place, gpu): (usize, &GpuEvidence)| {
            let claims = gpu.verify(&challenge.gpu_nonce(place), &trust);
            claims.map_err(|why| why.of(format_args!("GPU {place}")))
        };
        let gpus = self.gpus.iter().enumerate().map(verify).collect::<Result<_>>()?;
        Ok(Claims { cpu, gpus, roots })
    }
}

impl CpuEvidence {
    pub(crate) fn verify(&self, data: &[u8; 64], trust: &Trust) -> Result<CpuClaims> {
        Ok(match self {
            Self::Snp { report, chain } => CpuClaims::Snp(snp::verify(report, chain, data, trust)?),
            Self::Tdx { quote, tcb_info, qe_identity, chain } => {
                let tables = crate::intel::Tables::verify(tcb_info, qe_identity, chain, trust)?;
                CpuClaims::Tdx(Box::new(tdx::verify(quote, &tables, data, trust)?))
            }
        })
    }
}

impl GpuEvidence {
    /// Checks that this answer to a fresh nonce is from the GPU that a client was shown, in the same
    /// state. That client has verified the chain of the `attested` evidence.
    pub fn confirm(&self, nonce: &[u8; 32], attested: &Self) -> Result<()> {
        self.require_mode()?;
        nvidia::confirm(&self.report, nonce, (&attested.report, &attested.chain))
    }

    pub(crate) fn verify(&self, nonce: &[u8; 32], trust: &Trust) -> Result<GpuClaims> {
        self.require_mode()?;
        nvidia::verify(&self.report, &self.chain, nonce, trust)
    }

    fn require_mode(&self) -> Result<()> {
        match self.mode {
            GpuMode::Off => Err(Check::Mode.fails("its confidential mode is off")),
            GpuMode::Debug => Err(Check::Mode.fails("it is in debug mode (DevTools)")),
            GpuMode::On => Ok(()),
        }
    }
}

/// Holds what a report has signed to what it should have.
pub(crate) fn require_binding(signed: &[u8], expected: &[u8]) -> Result<()> {
    Check::Binding.require(signed == expected, "its report was not made for this handshake")
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types have an encoding")
}

fn hash<const N: usize>(algorithm: &'static digest::Algorithm, value: &impl Serialize) -> [u8; N] {
    let hash = digest::digest(algorithm, &encode(value));
    hash.as_ref().try_into().expect("the caller names the hash's size")
}
