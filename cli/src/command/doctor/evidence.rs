//! Shows what servers can prove of themselves, and writes a policy from that.

use std::path::Path;

use anyhow::{Context, Result};
use evenbeat_attest::{Check, Claims, CpuClaims, Policy, Rejection, Roots};
use evenbeat_core::failure::printable;
use evenbeat_runtime::attestation::{self, Shown};

use super::{Findings, detail, heading};
use crate::command::servers::Servers;

/// Gives what a server has proved. That it proves nothing is a problem only if it has a policy.
pub(super) fn check(servers: &Servers, index: usize, findings: &mut Findings) -> Option<Claims> {
    heading(format_args!("The evidence of {}", servers.names[index]));
    let policy = servers.policies.get(index);
    let verified = ask(servers, index).and_then(|shown| match verify(&shown) {
        Ok(claims) => Ok((shown, claims)),
        Err(why) => Err(printable(&why.to_string())),
    });
    let (Shown { evidence, challenge }, claims) = match verified {
        Ok(both) => both,
        Err(why) if policy.is_some() => {
            findings.problem(why, "with a policy, no session starts until the evidence verifies");
            return None;
        }
        Err(why) => {
            findings.note(why, "a session protects against the network, and not against its host");
            return None;
        }
    };
    describe(&claims, findings);
    let gpus = evidence.gpus.len();
    match policy.map(|policy| policy.admit(&evidence, &challenge, gpus, attestation::now())) {
        Some(Ok(_)) => findings.ok("the policy admits it"),
        Some(Err(why)) => findings.problem(
            printable(&why.to_string()),
            "change the policy only if you know why the server differs from it",
        ),
        None => findings.note(
            "no policy is given, so a session would check none of this",
            "write one with --write-policy, and give it to `run --attest`",
        ),
    }
    Some(claims)
}

pub(super) fn write_policy(path: &Path, claims: Option<&Claims>) -> Result<()> {
    let claims = claims.context("there is no policy to write, since no evidence verified")?;
    let written = evenbeat_runtime::create_whole(path, 0o644, Policy::text_for(claims).as_bytes());
    written.with_context(|| format!("cannot write {}", path.display()))?;
    detail(format_args!("A policy is in {}, for `evenbeat run --attest`.", path.display()));
    detail("It trusts what this server showed just now, whoever built its image.");
    Ok(())
}

fn ask(servers: &Servers, index: usize) -> Result<Shown, String> {
    let server = servers.find(index).map_err(|error| format!("{error:#}"))?;
    attestation::ask(&server, &servers.key).map_err(|error| servers.explain(error))
}

fn verify(Shown { evidence, challenge }: &Shown) -> Result<Claims, Rejection> {
    let under = |roots| evidence.verify(challenge, evidence.gpus.len(), roots, attestation::now());
    under(Roots::Vendors).or_else(|why| match why.check {
        Check::Root => under(Roots::Test).map_err(|_| why),
        _ => Err(why),
    })
}

fn describe(claims: &Claims, findings: &Findings) {
    match claims.roots {
        Roots::Vendors => findings.ok("the vendors have signed it, for this very connection"),
        Roots::Test => findings.note(
            "it is simulated, under a test root whose key is public",
            "anyone can forge such evidence, so trust it only in tests",
        ),
    }
    match &claims.cpu {
        CpuClaims::Snp(snp) => {
            findings.ok("a confidential VM on AMD SEV-SNP, not in debug mode");
            findings.ok(format_args!("its firmware is {}", snp.firmware));
            findings.ok(format_args!("its image is {}", hex::encode(snp.measurement)));
        }
        CpuClaims::Tdx(tdx) => {
            findings.ok("a confidential VM on Intel TDX, not in debug mode");
            findings.ok(format_args!("its firmware is up to date in table {}", tdx.evaluation));
            findings.ok(format_args!("its MRTD is {}", hex::encode(tdx.measurement)));
            for (index, register) in tdx.registers.iter().enumerate() {
                findings.ok(format_args!("its RTMR {index} is {}", hex::encode(register)));
            }
        }
    }
    for (index, gpu) in claims.gpus.iter().enumerate() {
        findings.ok(format_args!(
            "GPU {index} is in confidential mode, with driver {}, VBIOS {} and {} measurements",
            gpu.driver,
            gpu.vbios,
            gpu.measurements.len()
        ));
    }
}
