//! Builds the drop-in HIP library, which the `evenbeat` binary carries inside it.
//!
//! Cargo cannot yet make one package's artifact for another, and gives a `cdylib` no symbol
//! versions. So a nested cargo builds `guest-hip` as an archive, and the C compiler links it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[path = "guest-hip/exports.rs"]
mod exports;

/// All that the library is made from.
const INPUTS: [&str; 6] = ["guest-hip", "guest", "codeobj", "core", "ipc", "Cargo.lock"];

fn main() {
    for input in INPUTS {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=CC");
    let out = PathBuf::from(variable("OUT_DIR"));
    link_library(&build_archive(&out), &out);
    run(c_compiler()
        .args(["-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fvisibility=hidden"])
        .args(["guest-hip/audit.c", "-o"])
        .arg(out.join("audit.so")));
}

fn build_archive(out: &Path) -> PathBuf {
    // Beside `build/`, so that clippy and the build, each with its own OUT_DIR, share it.
    let build = out.ancestors().nth(2).filter(|build| build.ends_with("build"));
    let directory = build.and_then(Path::parent).unwrap_or(out).join("guest-library");
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["rustc", "--locked", "--package=evenbeat-guest-hip", "--crate-type=staticlib"]);
    cargo.args(["--target", &target]);
    // A program must outlive a panic in the library, whatever the binary's own profile says.
    let settings: &[&str] = if profile == "release" {
        cargo.arg("--release");
        &["release.panic='unwind'", "release.lto='thin'"]
    } else {
        &["dev.panic='unwind'", "dev.opt-level=0", "dev.package.evenbeat-guest.opt-level=1"]
    };
    cargo.args(settings.iter().map(|setting| format!("--config=profile.{setting}")));
    // The outer cargo holds the lock on its own directories. Its clippy, and its flags for
    // sanitizers or coverage, are not for this build.
    cargo.env("CARGO_TARGET_DIR", &directory).env("CARGO_BUILD_BUILD_DIR", &directory);
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    run(&mut cargo);
    directory.join(target).join(profile).join("libevenbeat_guest_hip.a")
}

fn link_library(archive: &Path, out: &Path) {
    let mut stubs = String::from("unsigned evenbeat_refuse(const char *name);\n");
    let mut versions = BTreeMap::<_, String>::new();
    let mut linker = c_compiler();
    for exports::Export { name, version, refusal } in exports::all() {
        *versions.entry(version).or_default() += &format!("{name}; ");
        linker.arg(format!("-Wl,--undefined={name}"));
        if let Some(result) = refusal {
            let body = format!("evenbeat_refuse(\"{name}\"); return (long){result};");
            stubs += &format!("long {name}(void) {{ {body} }}\n");
        }
    }
    let node = |(version, names)| format!("{version} {{ global: {names}local: *; }};\n");
    let script: String = versions.into_iter().map(node).collect();
    fs::write(out.join("refusals.c"), stubs).expect("OUT_DIR is writable");
    fs::write(out.join("versions.map"), script).expect("OUT_DIR is writable");
    // The library has threads and fork handlers, so `dlclose` must not unload it.
    run(linker
        .current_dir(out)
        .args(["-o", "libamdhip64.so", "refusals.c"])
        .arg(archive)
        .arg("-Wl,--version-script=versions.map,--no-undefined-version,--gc-sections,-Bsymbolic")
        .args(["-Wl,-z,nodelete", "-lgcc_s", "-lpthread", "-ldl", "-lrt", "-lm"]));
}

fn c_compiler() -> Command {
    let chosen = env::var("RUSTC_LINKER").or_else(|_| env::var("CC")).unwrap_or_default();
    let mut words = chosen.split_whitespace();
    let mut compiler = Command::new(words.next().unwrap_or("cc"));
    compiler.args(words).args(["-shared", "-fPIC", "-O1", "-s", "-Wl,-z,defs,-z,now"]);
    compiler
}

fn run(command: &mut Command) {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stdout(std::io::stderr()).status() {
        Ok(status) => assert!(status.success(), "{program} could not build the HIP library"),
        Err(error) => panic!("the HIP library needs {program}, which did not start: {error}"),
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
