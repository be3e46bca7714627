//! Each check refuses simulated evidence that is wrong in that one way.

use std::time::Duration;

use crate::certificates::{Trust, Vendor};
use crate::simulated::authority::{Curve, Holder, authority};
use crate::simulated::{self, Cpu};
use crate::*;

const POLICY: &str = include_str!("../../../tests/fixtures/policy-1.toml");
const CHALLENGE: Challenge = Challenge([9; 32]);
const NOW: Duration = Duration::from_secs(1_800_000_000);

fn good(cpu: Cpu) -> Evidence {
    simulated::evidence(cpu, &CHALLENGE, 1)
}

fn failed(policy: &str, evidence: &Evidence) -> Option<Check> {
    let policy: Policy = policy.parse().unwrap();
    policy.admit(evidence, &CHALLENGE, 1, NOW).err().map(|why| why.check)
}

#[test]
fn good_evidence_meets_version_1_and_the_policy_that_is_written_from_it() {
    for cpu in [Cpu::Snp, Cpu::Tdx] {
        let evidence = Evidence::decode(&good(cpu).encode()).unwrap();
        assert_eq!(failed(POLICY, &evidence), None);
        let text = Policy::text_for(&evidence.verify(&CHALLENGE, 1, Roots::Test, NOW).unwrap());
        assert_eq!(failed(&text, &evidence), None);
        assert!(!text.parse::<Policy>().unwrap().image_holds_evenbeat());
        let other = good(if cpu == Cpu::Snp { Cpu::Tdx } else { Cpu::Snp });
        assert_eq!(failed(&text, &other), Some(Check::Measurement));
    }
}

#[test]
fn each_key_of_a_policy_is_enforced() {
    for (cpu, from, to, check) in [
        (Cpu::Snp, "test-root = true", "", Check::Root),
        (Cpu::Tdx, "test-root = true", "", Check::Root),
        (Cpu::Snp, "\"5e", "\"5f", Check::Measurement),
        (Cpu::Snp, "bootloader = 7", "bootloader = 8", Check::Firmware),
        (Cpu::Snp, "microcode = 7", "microcode = 8", Check::Firmware),
        (Cpu::Tdx, "\"5E", "\"5F", Check::Measurement),
        (Cpu::Tdx, "rtmr2 = [\"03", "rtmr2 = [\"04", Check::Measurement),
        (Cpu::Tdx, "070107", "060108", Check::Firmware),
        (Cpu::Tdx, "evaluation = 7", "evaluation = 8", Check::Firmware),
        (Cpu::Snp, "580.65.06", "580.105.08", Check::Firmware),
        (Cpu::Snp, "96.00.74", "96.00.A5", Check::Firmware),
        (Cpu::Snp, "\n2 = ", "\n1 = ", Check::Measurement),
        (Cpu::Snp, "\n2 = ", "\n3 = ", Check::Measurement),
    ] {
        assert_eq!(failed(&POLICY.replacen(from, to, 1), &good(cpu)), Some(check), "{to}");
    }
}

#[test]
fn a_bad_policy_is_refused_with_its_reason() {
    for (from, to, words) in [
        ("version = 1", "new = 1\nversion = 2", "line 2: this is format version 2"),
        ("version = 1", "", "missing field `version`"),
        ("least-firmware", "least_firmware", "line 7: unknown field"),
        ("tee = 7", "te = 7", "line 7: unknown field"),
        ("\"5e", "\"", "line 6: expected 96 hexadecimal digits"),
        ("rtmr0 =", "rtmr0 = [] #", "line 11: an empty list"),
        ("rtmr2 =", "#", "needs `rtmr0`, `rtmr1` and `rtmr2`"),
        ("580.65.06", "r580", "line 18: expected a version"),
        ("\n2 = ", "\n02 = ", "line 22: expected the number of a block"),
        (POLICY, "version = 1", "it needs [snp] or [tdx]"),
    ] {
        let error = POLICY.replacen(from, to, 1).parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_report_that_is_truly_signed_is_refused_for_what_it_says() {
    for (cpu, offset, change, check) in [
        (Cpu::Snp, snp::POLICY, snp::MAY_DEBUG, Check::Mode),
        (Cpu::Snp, snp::POLICY, snp::MAY_MIGRATE, Check::Mode),
        (Cpu::Snp, snp::PRIVILEGE, u32::MAX.into(), Check::Mode),
        (Cpu::Snp, snp::KEY_INFO, 4, Check::Format),
        (Cpu::Snp, snp::DATA + 56, 1, Check::Binding),
        (Cpu::Snp, snp::CHIP, 1, Check::Certificate),
        (Cpu::Snp, snp::FIRMWARE[0], 8, Check::Certificate),
        (Cpu::Snp, snp::FIRMWARE[2], 1, Check::Firmware),
        (Cpu::Snp, snp::FIRMWARE[3], 1, Check::Firmware),
        (Cpu::Tdx, tdx::ATTRIBUTES, tdx::DEBUG, Check::Mode),
        (Cpu::Tdx, tdx::ATTRIBUTES, tdx::SEPT_VE_DISABLE, Check::Mode),
        (Cpu::Tdx, tdx::ATTRIBUTES, 1 << 29, Check::Mode),
        (Cpu::Tdx, tdx::DATA + 56, 1, Check::Binding),
        (Cpu::Tdx, tdx::SVN, 1, Check::Firmware),
    ] {
        let edit = |report: &mut Vec<u8>| {
            report[offset..].iter_mut().zip(change.to_le_bytes()).for_each(|(it, by)| *it ^= by);
        };
        let evidence = simulated::vouch(cpu, &CHALLENGE, good(cpu).gpus, &edit);
        assert_eq!(failed(POLICY, &evidence), Some(check), "{cpu:?} at {offset}");
    }
}

#[test]
fn intels_tables_are_enforced() {
    let other = "11".repeat(48);
    for (path, value, check) in [
        ("/nextUpdate", "2026-01-01T00:00:00Z".into(), Check::Expiry),
        ("/id", "SGX".into(), Check::Format),
        ("/fmspc", other[..12].into(), Check::Certificate),
        ("/mrsigner", other[..64].into(), Check::Certificate),
        ("/isvprodid", 1.into(), Check::Certificate),
        ("/tdxModuleIdentities/0/mrsigner", other[..].into(), Check::Certificate),
        ("/tdxModuleIdentities/0/tcbLevels/0/tcb/isvsvn", 8.into(), Check::Firmware),
        ("/tcbLevels/0/tcbStatus", "OutOfDate".into(), Check::Firmware),
        ("/tcbLevels/0/tcb/isvsvn", 1.into(), Check::Firmware),
        ("/tcbLevels/0/tcb/pcesvn", 8.into(), Check::Firmware),
        ("/tcbLevels/0/tcb/sgxtcbcomponents/15/svn", 8.into(), Check::Firmware),
        ("/tcbLevels/0/tcb/tdxtcbcomponents/2/svn", 8.into(), Check::Firmware),
    ] {
        let edit = |table: &mut serde_json::Value| {
            table.pointer_mut(path).into_iter().for_each(|it| it.clone_from(&value));
        };
        let mut evidence = good(Cpu::Tdx);
        evidence.cpu = simulated::tdx_quote(&CHALLENGE.report_data(&evidence.gpus), &|_| {}, &edit);
        assert_eq!(failed(POLICY, &evidence), Some(check), "{path}");
    }
}

#[test]
fn each_gpu_is_confidential_bound_to_its_place_and_vouched_for() {
    let gpu = |edit| simulated::gpu(&CHALLENGE.gpu_nonce(0), edit);
    let plain = gpu(&|_| {});
    let mut altered = plain.clone();
    altered.report[60] ^= 1;
    for (gpus, check) in [
        (vec![], Check::Format),
        (vec![plain.clone(); 2], Check::Format),
        (vec![GpuEvidence { mode: GpuMode::Debug, ..plain.clone() }], Check::Mode),
        (vec![gpu(&|it| *it.iter_mut().nth_back(1).unwrap() = 2)], Check::Mode),
        (vec![gpu(&|it| *it.iter_mut().nth_back(6).unwrap() = 0)], Check::Certificate),
        (vec![simulated::gpu(&CHALLENGE.gpu_nonce(1), &|_| {})], Check::Binding),
        // The last field becomes the older one for protected PCIe.
        (vec![gpu(&|it| *it.iter_mut().nth_back(5).unwrap() = 21)], Check::Mode),
        (vec![altered], Check::Signature),
    ] {
        let evidence = simulated::vouch(Cpu::Snp, &CHALLENGE, gpus, &|_| {});
        assert_eq!(failed(POLICY, &evidence), Some(check));
    }
    let swapped = Evidence { gpus: vec![plain], ..good(Cpu::Snp) };
    assert_eq!(failed(POLICY, &swapped), Some(Check::Binding));
}

#[test]
fn a_gpu_is_confirmed_only_by_its_own_key_for_a_fresh_nonce_in_the_same_state() {
    let attested = simulated::gpu(&[1; 32], &|_| {});
    let failed =
        |fresh: &GpuEvidence, attested| fresh.confirm(&[2; 32], attested).err().map(|it| it.check);
    let fresh = simulated::gpu(&[2; 32], &|_| {});
    assert_eq!(failed(&fresh, &attested), None);
    assert_eq!(failed(&attested, &attested), Some(Check::Binding));
    assert_eq!(
        failed(&GpuEvidence { mode: GpuMode::Debug, ..fresh.clone() }, &attested),
        Some(Check::Mode)
    );
    let another = GpuEvidence { chain: simulated::vendor().chain, ..attested.clone() };
    assert_eq!(failed(&fresh, &another), Some(Check::Signature));
    // A byte of the first measurement, and then one of the way that GPUs are passed through.
    for at in [60, fresh.report.len() - 98] {
        let changed = simulated::gpu(&[2; 32], &|report| report[at] ^= 1);
        assert_eq!(failed(&changed, &attested), Some(Check::Measurement));
    }
}

#[test]
fn each_signature_of_a_cpus_report_is_checked() {
    // For TDX: the VM's report, the key that signed it, and the quoting enclave's report.
    for (cpu, offset) in [(Cpu::Snp, 4), (Cpu::Tdx, 30), (Cpu::Tdx, 710), (Cpu::Tdx, 770)] {
        let mut evidence = good(cpu);
        let (CpuEvidence::Snp { report, .. } | CpuEvidence::Tdx { quote: report, .. }) =
            &mut evidence.cpu;
        report[offset] ^= 1;
        assert_eq!(failed(POLICY, &evidence), Some(Check::Signature), "{cpu:?} at {offset}");
    }
    let mut evidence = good(Cpu::Tdx);
    let CpuEvidence::Tdx { tcb_info, .. } = &mut evidence.cpu else { unreachable!() };
    *tcb_info = String::from_utf8_lossy(tcb_info).replace("9999", "9998").into();
    assert_eq!(failed(POLICY, &evidence), Some(Check::Signature));
}

#[test]
fn revocation_needs_a_current_list_from_the_issuer() {
    let root = Holder::root();
    let impostor = Holder::new("evenbeat test root", 99, Curve::P384);
    let clean = root.list(&[77], None);
    for (revocations, check) in [
        (vec![clean.clone(); 16], None),
        (vec![clean.clone(); 17], Some(Check::Format)),
        (vec![], Some(Check::Revocation)),
        (vec![root.list(&[], Some(b"20260101000000Z"))], Some(Check::Revocation)),
        (vec![impostor.list(&[], None)], Some(Check::Revocation)),
        (vec![clean, root.list(&[simulated::vendor().serial], None)], Some(Check::Revocation)),
    ] {
        assert_eq!(failed(POLICY, &Evidence { revocations, ..good(Cpu::Snp) }), check);
    }
}

#[test]
fn a_chain_holds_only_through_authorities_that_signed_it_and_in_its_time() {
    let root = Holder::root();
    let middle = |extensions| root.issue(Holder::new("middle", 20, Curve::P384), extensions);
    let below = |issuer: &Holder| issuer.issue(Holder::new("leaf", 21, Curve::P384), &[]).chain;
    let check = |chain: &[u8], now| {
        let trust = Trust::new(Roots::Test, &[], now).unwrap();
        trust.leaf(chain, Vendor::Amd, 3).err().map(|why| why.check)
    };
    let extensions = [authority()];
    let real = middle(&extensions);
    let mut forger = real.clone();
    forger.serial = 22;
    assert_eq!(check(&below(&real), NOW), None);
    assert_eq!(check(&below(&real), Duration::ZERO), Some(Check::Expiry));
    assert_eq!(check(&below(&real), Duration::MAX), Some(Check::Expiry));
    assert_eq!(check(&below(&forger), NOW), Some(Check::Signature));
    assert_eq!(check(&below(&middle(&[])), NOW), Some(Check::Certificate));
    assert_eq!(check(&below(&root), NOW), Some(Check::Certificate));
}

#[test]
fn evidence_has_a_limit() {
    let mut bytes = good(Cpu::Snp).encode();
    bytes.resize(EVIDENCE_BYTES, 0);
    assert!(Evidence::decode(&bytes).is_ok());
    bytes.push(0);
    assert_eq!(Evidence::decode(&bytes).unwrap_err().check, Check::Format);
}

#[test]
fn a_server_gives_linux_the_data_and_passes_on_the_files_of_its_provider() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let list = Holder::root().list(&[], None);
    let pem = x509_cert::der::pem::encode_string("X509 CRL", Default::default(), &list).unwrap();
    let write = |name, bytes: &[u8]| std::fs::write(folder.join(name), bytes).unwrap();
    write("outblob", b"report");
    write("amd-chain.pem", b"chain");
    write("one.crl", &list);
    write("other.crl", pem.as_bytes());
    assert_eq!(gather::revocations(folder).unwrap(), [list.clone(), list]);
    write("provider", b"sev_guest\n");
    let asked = gather::ask(folder, &[5; 64], folder).unwrap();
    assert!(
        matches!(asked, CpuEvidence::Snp { report, chain } if report == b"report" && chain == b"chain")
    );
    assert_eq!(std::fs::read(folder.join("inblob")).unwrap(), [5; 64]);
    write("provider", b"tdx_guest\n");
    let error = gather::ask(folder, &[5; 64], folder).unwrap_err().to_string();
    assert!(error.contains("intel-tcb-info.json"), "{error}");
}
