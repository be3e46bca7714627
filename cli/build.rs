//! Builds the drop-in libraries, which the `evenbeat` binary carries inside it.
//!
//! Cargo cannot yet make one package's artifact for another, and gives a `cdylib` no symbol
//! versions. So a nested cargo builds each as an archive, and the C compiler links them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[path = "../guest/hip/exports.rs"]
mod exports;

/// All that the libraries are made from.
const INPUTS: [&str; 5] = ["guest", "backend-common/codeobj", "core", "runtime/ipc", "Cargo.lock"];

fn main() {
    for input in INPUTS {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=CC");
    let out = PathBuf::from(variable("OUT_DIR"));
    link_listed(&build_archive("hip", &out), exports::all(), &out, "libamdhip64.so");
    let others = build_archive("rocm", &out);
    exports::others().into_iter().for_each(|(name, list)| link_listed(&others, list, &out, name));
    link_cuda(&build_archive("cuda", &out), &out);
    for (name, version, flags) in [("libnccl.so", 2, None), ("librccl.so", 1, Some("-DRCCL"))] {
        let soname = format!("-Wl,-soname,{name}.{version}");
        let source = ["guest/common/nccl.c", &soname, "-ldl", "-o"];
        run(c_compiler().args(flags).args(source).arg(out.join(name)));
    }
    run(c_compiler()
        .args(["-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fvisibility=hidden"])
        // An older unwinder cannot pass the module's frames, as it must to cancel a thread in `open`.
        .arg("-foptimize-sibling-calls")
        .args(["audit", "paths", "symbols"].map(|name| format!("guest/session/ld_{name}.c")))
        .arg("-o")
        .arg(out.join("audit.so")));
}

fn build_archive(vendor: &str, out: &Path) -> PathBuf {
    // Beside `build/`, so that clippy and the build, each with its own OUT_DIR, share it.
    let build = out.ancestors().nth(2).filter(|build| build.ends_with("build"));
    let directory = build.and_then(Path::parent).unwrap_or(out).join("guest-library");
    let target = variable("TARGET");
    let profile = variable("PROFILE");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "rustc",
        "--locked",
        &format!("--package=evenbeat-guest-{vendor}"),
        "--crate-type=staticlib",
    ]);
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
    directory.join(target).join(profile).join(format!("libevenbeat_guest_{vendor}.a"))
}

fn link_listed(archive: &Path, list: Vec<exports::Export>, out: &Path, file: &str) {
    let mut stubs = String::from("void evenbeat_refuse(const char *name);\n");
    let mut versions = BTreeMap::<_, String>::new();
    let mut linker = c_compiler();
    for exports::Export { name, version, refusal } in list {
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
    link(linker.arg("refusals.c"), archive, &script, out, file);
}

/// NVIDIA's symbols have no versions. The table behind `cuGetProcAddress` names all the driver's.
fn link_cuda(archive: &Path, out: &Path) {
    let mut linker = c_compiler();
    // Nothing names NVML's, so the linker is given one from each of its modules.
    let nvml =
        ["Init", "DeviceGetCount", "DeviceGetClock", "UnitGetCount", "InternalGetExportTable"];
    linker.args(nvml.map(|name| format!("-Wl,--undefined=nvml{name}")));
    linker.args(["-Wl,--undefined=cuGetProcAddress_v2", "-Wl,-soname,libcuda.so.1"]);
    linker.arg("-Wl,--undefined=evenbeat_nccl");
    let exports = "{ global: cu[A-Z]*; nvml[A-Z]*; evenbeat_nccl; local: *; };";
    link(&mut linker, archive, exports, out, "libcuda.so.1");
}

fn link(linker: &mut Command, archive: &Path, exports: &str, out: &Path, name: &str) {
    fs::write(out.join("exports.map"), exports).expect("OUT_DIR is writable");
    // A library has threads and fork handlers, so `dlclose` must not unload it.
    run(linker
        .current_dir(out)
        .args(["-o", name])
        .arg(archive)
        .arg("-Wl,--version-script=exports.map,--no-undefined-version,--gc-sections,-Bsymbolic")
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
        Ok(status) => assert!(status.success(), "{program} could not build a drop-in library"),
        Err(error) => panic!("the drop-in libraries need {program}, which did not start: {error}"),
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
