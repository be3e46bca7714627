//! The server's side: the CPU's report from Linux, and the vendors' certificates from a folder.
//!
//! The folder is read for each handshake, so its lists can be renewed under a running server. A client
//! verifies all of it, so it need not be in the measured image.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use rustls_pki_types::CertificateRevocationListDer;
use rustls_pki_types::pem::PemObject;

use crate::evidence::{Challenge, CpuEvidence, EVIDENCE_BYTES, Evidence, GpuEvidence};

/// Linux 6.7 and later make a report for each folder that is made here.
pub const REPORTS: &str = "/sys/kernel/config/tsm/report";

/// Has this VM's CPU vouch for the evidence of its GPUs.
pub fn evidence(
    challenge: &Challenge,
    gpus: Vec<GpuEvidence>,
    certificates: Option<&Path>,
) -> io::Result<Evidence> {
    if !Path::new(REPORTS).is_dir() {
        return Err(io::Error::other(format!("it is not a confidential VM: it has no {REPORTS}")));
    }
    let folder = certificates.ok_or(io::Error::other("it was started without --certificates"))?;
    let request =
        tempfile::Builder::new().prefix("evenbeat-").tempdir_in(REPORTS).map_err(explain)?.keep();
    let cpu = ask(&request, &challenge.report_data(&gpus), folder);
    // Its files cannot be removed, and go with it.
    let _ = fs::remove_dir(&request);
    Ok(Evidence { cpu: cpu?, gpus, revocations: revocations(folder)? })
}

/// Another process that wrote to `request` would only spoil the binding, which the client checks.
pub(crate) fn ask(request: &Path, data: &[u8; 64], folder: &Path) -> io::Result<CpuEvidence> {
    fs::write(request.join("inblob"), data).map_err(explain)?;
    let report = read(&request.join("outblob"))?;
    let file = |name| read(&folder.join(name));
    match String::from_utf8_lossy(&read(&request.join("provider"))?).trim() {
        "sev_guest" => Ok(CpuEvidence::Snp { report, chain: file("amd-chain.pem")? }),
        "tdx_guest" => Ok(CpuEvidence::Tdx {
            quote: report,
            tcb_info: file("intel-tcb-info.json")?,
            qe_identity: file("intel-qe-identity.json")?,
            chain: file("intel-chain.pem")?,
        }),
        other => Err(io::Error::other(format!("reports from `{other}` are not supported"))),
    }
}

/// The files of a request are root's, whoever has made its folder.
fn explain(error: io::Error) -> io::Error {
    let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
    let remedy =
        if is_denied { "; a server that is not root's needs CAP_DAC_OVERRIDE" } else { "" };
    io::Error::other(format!("{REPORTS}: {error}{remedy}"))
}

/// Each `*.crl` in a folder, which may be in DER or PEM.
pub(crate) fn revocations(folder: &Path) -> io::Result<Vec<Vec<u8>>> {
    let mut lists = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "crl") {
            let bytes = read(&path)?;
            let decoded = CertificateRevocationListDer::from_pem_slice(&bytes);
            lists.push(decoded.map_or(bytes, |der| der.to_vec()));
        }
    }
    Ok(lists)
}

/// Stops just past the limit of all evidence, which is then refused for its size.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let limit = EVIDENCE_BYTES as u64 + 1;
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(io::Error::other(format!("{}: {error}", path.display()))),
    }
}
