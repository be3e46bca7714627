//! A GPU's evidence of its confidential mode. The types are those of `nvml.h`.

use evenbeat_attest::{GpuEvidence, GpuMode};
use evenbeat_core::device::DeviceError;

use crate::api::{Api, LIBRARY};
use crate::driver;
use crate::nvml::Nvml;

const ENABLED: u32 = 1;
const PRODUCTION: u32 = 2;

#[derive(Default)]
#[repr(C)]
struct State {
    environment: u32,
    feature: u32,
    dev_tools: u32,
}

#[repr(C)]
struct Certificates {
    _identity_len: u32,
    chain_len: u32,
    _identity: [u8; 0x1000],
    chain: [u8; 0x1400],
}

#[repr(C)]
struct Report {
    _has_controllers: u32,
    len: u32,
    _controllers_len: u32,
    nonce: [u8; 32],
    bytes: [u8; 0x2000],
    _controllers: [u8; 0x1000],
}

/// Has the GPU with this ordinal sign a nonce. It fails if confidential mode is off.
pub fn evidence(ordinal: u32, nonce: [u8; 32]) -> Result<GpuEvidence, DeviceError> {
    ask(ordinal, |nvml| {
        let evidence = gather(nvml, nonce)?;
        // Otherwise the driver lets go of the GPU before a worker opens it, and the host could reset it.
        let mut persistence = 0_u32;
        // SAFETY: the call takes a GPU, and an enumeration.
        unsafe { nvml.ask_gpu(c"nvmlDeviceGetPersistenceMode", &mut persistence) }?;
        (persistence == ENABLED).then_some(evidence).ok_or("its persistence mode is off".into())
    })
}

/// The same, in a process that holds that GPU open.
pub fn evidence_while_open(ordinal: u32, nonce: [u8; 32]) -> Result<GpuEvidence, DeviceError> {
    ask(ordinal, |nvml| gather(nvml, nonce))
}

/// Whether the driver is in confidential mode, with DevTools or without.
pub fn is_confidential(nvml: Nvml) -> bool {
    state(nvml).is_ok()
}

fn ask(
    ordinal: u32,
    question: impl FnOnce(Nvml) -> Result<GpuEvidence, String>,
) -> Result<GpuEvidence, DeviceError> {
    let (_, nvml) = driver::find(&Api::load(LIBRARY)?, ordinal)?;
    let nvml = nvml.ok_or("NVML, which gives its evidence, is missing".into());
    nvml.and_then(question).map_err(DeviceError::Unavailable)
}

/// Fails if the mode is off.
fn state(nvml: Nvml) -> Result<State, String> {
    let mut state = State::default();
    // SAFETY: the call takes that type.
    unsafe { nvml.ask_system(c"nvmlSystemGetConfComputeState", &mut state) }
        .map_err(|why| format!("its confidential mode is off, or unknown to its driver: {why}"))?;
    (state.feature == ENABLED).then_some(state).ok_or("its confidential mode is off".into())
}

fn gather(nvml: Nvml, nonce: [u8; 32]) -> Result<GpuEvidence, String> {
    let state = state(nvml)?;
    let is_closed = state.dev_tools == 0 && state.environment == PRODUCTION;
    // SAFETY: both hold only numbers.
    let (mut certificates, mut report): (Certificates, Report) = unsafe { std::mem::zeroed() };
    report.nonce = nonce;
    // SAFETY: each call takes a GPU, and that type.
    unsafe {
        nvml.ask_gpu(c"nvmlDeviceGetConfComputeGpuCertificate", &mut certificates)?;
        nvml.ask_gpu(c"nvmlDeviceGetConfComputeGpuAttestationReport", &mut report)?;
    }
    let filled = |bytes: &[u8], len: u32| {
        bytes.get(..len as usize).map(Vec::from).ok_or("NVML gave a length out of range")
    };
    Ok(GpuEvidence {
        mode: if is_closed { GpuMode::On } else { GpuMode::Debug },
        report: filled(&report.bytes, report.len)?,
        chain: filled(&certificates.chain, certificates.chain_len)?,
    })
}
