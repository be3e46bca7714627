//! A server's evidence, and policies.

use std::time::Duration;

use evenbeat_attest::simulated::{self, Cpu};
use evenbeat_attest::{Challenge, Evidence, Policy, Roots};

const CHALLENGE: Challenge = Challenge([9; 32]);
const NOW: Duration = Duration::from_secs(1_800_000_000);

/// The first byte says what the rest is. A report alone is signed here, so that it reaches the checks
/// behind the signature. Whatever verifies must give a policy that admits it.
pub fn check(input: &[u8]) -> bool {
    let Some((kind, rest)) = input.split_first() else { return false };
    let replace = |report: &mut Vec<u8>| *report = rest.into();
    let gpu = |edit| vec![simulated::gpu(&CHALLENGE.gpu_nonce(0), edit)];
    let evidence = match kind {
        0 => Evidence::decode(rest).ok(),
        1 => Some(simulated::vouch(Cpu::Snp, &CHALLENGE, gpu(&replace), &|_| {})),
        2 | 3 => {
            let flip = |report: &mut Vec<u8>| {
                report.iter_mut().zip(rest).for_each(|(byte, change)| *byte ^= change);
            };
            let cpu = if *kind == 2 { Cpu::Snp } else { Cpu::Tdx };
            Some(simulated::vouch(cpu, &CHALLENGE, gpu(&|_| {}), &flip))
        }
        _ => return String::from_utf8_lossy(rest).parse::<Policy>().is_ok(),
    };
    let Some(evidence) = evidence else { return false };
    assert!(evidence.verify(&CHALLENGE, 1, Roots::Vendors, NOW).is_err());
    let Ok(claims) = evidence.verify(&CHALLENGE, 1, Roots::Test, NOW) else { return false };
    let policy: Policy = Policy::text_for(&claims).parse().unwrap();
    policy.admit(&evidence, &CHALLENGE, 1, NOW).unwrap();
    true
}

/// One of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![[&[2][..], &[0; 672]].concat(), [&[3][..], &[0; 584]].concat()];
    for cpu in [Cpu::Snp, Cpu::Tdx] {
        let evidence = simulated::evidence(cpu, &CHALLENGE, 1);
        let report = &evidence.gpus[0].report;
        let claims = evidence.verify(&CHALLENGE, 1, Roots::Test, NOW).unwrap();
        seeds.push([&[0], &evidence.encode()[..]].concat());
        seeds.push([&[1], &report[..report.len() - 96]].concat());
        seeds.push([&[4], Policy::text_for(&claims).as_bytes()].concat());
    }
    seeds
}
