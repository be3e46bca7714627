//! Evidence in the vendors' own formats, under the test root. Anyone can make it, so it proves nothing.

pub(crate) mod authority;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

pub(crate) use self::authority::root_key;
use self::authority::{Curve, Holder, authority, der, extension, listed, octets, sequence};
use crate::evidence::{Challenge, CpuEvidence, Evidence, GpuEvidence, GpuMode};
use crate::{intel, nvidia, snp, tdx};

/// The launch measurement of a simulated VM.
pub const MEASUREMENT: [u8; 48] = [0x5e; 48];

/// The security version of every part of its firmware.
const SVN: u8 = 7;

/// A kind of confidential VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    /// AMD SEV-SNP.
    Snp,
    /// Intel TDX.
    Tdx,
}

/// Changes a report before it is signed.
pub type Edit<'a> = &'a dyn Fn(&mut Vec<u8>);

/// That of a VM with a number of GPUs.
pub fn evidence(cpu: Cpu, challenge: &Challenge, gpus: usize) -> Evidence {
    let gpus = (0..gpus).map(|place| gpu(&challenge.gpu_nonce(place), &|_| {})).collect();
    vouch(cpu, challenge, gpus, &|_| {})
}

/// That of a VM whose GPUs have said this.
pub fn vouch(cpu: Cpu, challenge: &Challenge, gpus: Vec<GpuEvidence>, edit: Edit<'_>) -> Evidence {
    let data = challenge.report_data(&gpus);
    let cpu = match cpu {
        Cpu::Snp => snp_report(&data, edit),
        Cpu::Tdx => tdx_quote(&data, edit, &|_| {}),
    };
    Evidence { cpu, gpus, revocations: vec![Holder::root().list(&[], None)] }
}

/// That of a GPU in confidential mode.
pub fn gpu(nonce: &[u8; 32], edit: Edit<'_>) -> GpuEvidence {
    let firmware = [0xf1; 48];
    let middle = [("test provisioner", 3), ("test boot ROM", 4)].into_iter();
    let issuer = middle.fold(vendor(), |issuer, (name, serial)| {
        issuer.issue(Holder::new(name, serial, Curve::P384), &[authority()])
    });
    let leaf = Holder::new("GH100 simulated", 5, Curve::P384);
    let leaf = issuer.issue(leaf, &[extension(nvidia::FIRMWARE_ID, &firmware)]);
    let block = |index| [&[index, 1, 51, 0, 1, 48, 0][..], &[index; 48]].concat();
    let field = |kind: usize, value: &[u8]| [vec![kind as u8, 0], counted(2, value)].concat();
    let fields = [
        field(nvidia::DRIVER, b"580.65.06\0"),
        field(nvidia::VBIOS, &[0, 0x74, 0, 0x96, 1, 0, 0, 0]),
        field(nvidia::FIRMWARE, &firmware),
        field(nvidia::FEATURE, &[1, 0]),
    ];
    let request = [&nvidia::REQUEST[..], nonce, &[0]].concat();
    let blocks = counted(3, &[block(1), block(2)].concat());
    let fields = counted(2, &fields.concat());
    let mut report =
        [&request[..], &nvidia::RESPONSE, &[0, 0, 2], &blocks, &[0; 32], &fields].concat();
    edit(&mut report);
    report.extend(leaf.sign(&report));
    GpuEvidence { mode: GpuMode::On, report, chain: leaf.chain }
}

/// The authority below the root.
pub(crate) fn vendor() -> Holder {
    Holder::root().issue(Holder::new("test vendor", 2, Curve::P384), &[authority(), listed()])
}

fn snp_report(data: &[u8; 64], edit: Edit<'_>) -> CpuEvidence {
    let chip = [0xc1; 64];
    let versions = [snp::BOOTLOADER, snp::TEE, snp::SNP, snp::MICROCODE];
    let mut extensions = versions.map(|id| extension(id, &der(&SVN))).to_vec();
    extensions.push(extension(snp::CHIP_ID, &chip));
    let vcek = vendor().issue(Holder::new("test VCEK", 6, Curve::P384), &extensions);
    let mut report = vec![0; snp::SIGNATURE];
    put(&mut report, snp::VERSION, &[3]);
    put(&mut report, snp::ALGORITHM, &[1]);
    put(&mut report, snp::DATA, data);
    put(&mut report, snp::MEASUREMENT, &MEASUREMENT);
    put(&mut report, snp::CHIP, &chip);
    for offset in snp::FIRMWARE {
        put(&mut report, offset, &[SVN, SVN, 0, 0, 0, 0, SVN, SVN]);
    }
    edit(&mut report);
    for number in vcek.sign(&report).chunks(48) {
        report.extend(number.iter().rev().chain(&[0; snp::NUMBER_BYTES - 48]));
    }
    report.resize(snp::BYTES, 0);
    CpuEvidence::Snp { report, chain: vcek.chain }
}

/// `edit` gets the VM's report, and `edit_table` each of Intel's tables.
pub(crate) fn tdx_quote(
    data: &[u8; 64],
    edit: Edit<'_>,
    edit_table: &dyn Fn(&mut Value),
) -> CpuEvidence {
    let mut body = vec![0; tdx::BODY_BYTES];
    put(&mut body, tdx::SVN, &[SVN, 1, SVN]);
    put(&mut body, tdx::ATTRIBUTES, &tdx::SEPT_VE_DISABLE.to_le_bytes());
    put(&mut body, tdx::MEASUREMENT, &MEASUREMENT);
    put(&mut body, tdx::REGISTERS, [[1; 48], [2; 48], [3; 48]].as_flattened());
    put(&mut body, tdx::DATA, data);
    edit(&mut body);
    let signed = [&[4, 0][..], &tdx::KIND, &[0; 4], &tdx::INTEL, &[0; 20], &body].concat();

    let pck = Holder::new("test PCK", 7, Curve::P256);
    let pck = vendor().issue(pck, &[extension(intel::PLATFORM, &platform())]);
    let quoter = Holder::new("test quoting enclave", 8, Curve::P256);
    let key = &quoter.public_key()[1..];
    let mut enclave = vec![0; tdx::ENCLAVE_BYTES];
    put(&mut enclave, tdx::ENCLAVE_DATA, digest(&SHA256, key).as_ref());
    let chain = counted(4, &pck.chain);
    let proof = [&enclave[..], &pck.sign(&enclave), &counted(2, &[]), &[5, 0], &chain].concat();
    let proof = [&quoter.sign(&signed)[..], key, &[6, 0], &counted(4, &proof)].concat();

    let signer = Holder::root().issue(Holder::new("test tables", 9, Curve::P256), &[listed()]);
    let [tcb_info, qe_identity] = tables().map(|(name, mut table)| {
        table["issueDate"] = "2025-01-01T00:00:00Z".into();
        table["nextUpdate"] = "9999-01-01T00:00:00Z".into();
        table["tcbEvaluationDataNumber"] = SVN.into();
        edit_table(&mut table);
        let signature = hex::encode(signer.sign(table.to_string().as_bytes()));
        json!({ name: table, "signature": signature }).to_string().into_bytes()
    });
    let quote = [signed, counted(4, &proof)].concat();
    CpuEvidence::Tdx { quote, tcb_info, qe_identity, chain: signer.chain }
}

fn platform() -> Vec<u8> {
    let pair = |arcs: &[u32], value| {
        let id = arcs.iter().try_fold(intel::PLATFORM, |id, &arc| id.push_arc(arc));
        sequence(&[der(&id.expect("the identifier is short")), value])
    };
    let versions: Vec<_> = (1..=17).map(|arc| pair(&[2, arc], der(&SVN))).collect();
    let versions = pair(&[2], sequence(&versions));
    sequence(&[versions, pair(&[3], octets(&[0; 2])), pair(&[4], octets(&[0; 6]))])
}

fn tables() -> [(&'static str, Value); 2] {
    let levels = |tcb| json!([{ "tcb": tcb, "tcbStatus": "UpToDate" }]);
    let components = |svn: [u8; 16]| svn.map(|svn| json!({ "svn": svn }));
    let module = json!({
        "id": "TDX_01", "mrsigner": "00".repeat(48), "tcbLevels": levels(json!({ "isvsvn": SVN })),
        "attributes": "00".repeat(8), "attributesMask": "FF".repeat(8),
    });
    let least = json!({
        "sgxtcbcomponents": components([SVN; 16]), "pcesvn": SVN,
        "tdxtcbcomponents": components(std::array::from_fn(|at| if at < 3 { SVN } else { 0 })),
    });
    let platforms = json!({
        "id": "TDX", "version": 3, "fmspc": "00".repeat(6), "pceId": "0000",
        "tdxModule": module, "tdxModuleIdentities": [module], "tcbLevels": levels(least),
    });
    let enclave = json!({
        "id": "TD_QE", "version": 2, "mrsigner": "00".repeat(32), "isvprodid": 0,
        "miscselect": "00000000", "miscselectMask": "FFFFFFFF",
        "attributes": "00".repeat(16), "attributesMask": "FF".repeat(16),
        "tcbLevels": levels(json!({ "isvsvn": 0 })),
    });
    [("tcbInfo", platforms), ("enclaveIdentity", enclave)]
}

/// The bytes after their length, which takes `width` bytes.
fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_le_bytes()[..width], bytes].concat()
}

fn put(report: &mut [u8], offset: usize, bytes: &[u8]) {
    report[offset..][..bytes.len()].copy_from_slice(bytes);
}
