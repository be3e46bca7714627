//! The graph example, as an ordinary HIP program and through the Rust API, and the benchmark.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::harness::{Server, built, evenbeat, outcome, run_locally};

const SAMPLE: &str = include_str!("../../examples/graph/sample.gr");
/// The paths are 1-2-3-6-7, and 1-4-5-2-3-6-7-8-10.
const SEARCHES: &str = "\
graph: 12 nodes, 22 arcs
bfs: 10 reached from node 1, the farthest is node 7 at 4; matches the CPU
sssp: 10 reached from node 1, the farthest is node 10 at 210; matches the CPU
";

/// The example as `hipcc` builds it.
pub static HIP_EXAMPLE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/graph/graph.hip");
    let draft = folder.path().join("graph");
    let built_by_hipcc =
        Command::new("hipcc").args(["--offload-arch=gfx90a", source, "-o"]).arg(&draft).output();
    let built_by_hipcc =
        built_by_hipcc.expect("hipcc is needed; install Debian's hipcc and libamdhip64-dev");
    assert!(built_by_hipcc.status.success(), "{built_by_hipcc:?}");
    let program = folder.path().with_file_name("graph-example");
    std::fs::rename(draft, &program).unwrap();
    program
});

/// Runs a program on the sample with a server of its own, and on a grid through a relay.
fn solves(program: &Path) -> String {
    let server = Server::start(&[]);
    let file = server.folder.path().join("a graph.gr");
    let on_file = |text: &str| {
        std::fs::write(&file, text).unwrap();
        outcome(run_locally(&["--"]).arg(program).arg(&file))
    };
    let sample =
        on_file(&format!("\u{feff}{}", SAMPLE.replace('\n', " \r\n"))).expect(0, "").stdout;
    assert!(
        sample.starts_with(SEARCHES) && sample.matches("matches the CPU").count() == 3,
        "{sample}"
    );
    on_file("p sp 2 1\n\na 1 3 5\n").expect(2, "line 3: a node must be a whole number from 1 to 2");

    let (_relay, address) = server.relay(&["--delay", "5ms"]);
    let grid = outcome(server.run(&address, &["--"]).arg(program).args(["--grid", "3000"]))
        .expect(0, "")
        .stdout;
    assert_eq!(grid.matches("matches the CPU").count(), 3, "{grid}");
    grid.lines().take(3).collect()
}

#[test]
fn the_rust_example_matches_the_cpu() {
    assert!(solves(&built("examples/graph")).starts_with("graph: 3000 nodes"));
}

#[test]
fn the_unmodified_hip_example_gives_the_same_answers() {
    let rust =
        outcome(run_locally(&["--"]).arg(built("examples/graph")).args(["--grid", "3000"])).stdout;
    assert_eq!(solves(&HIP_EXAMPLE), rust.lines().take(3).collect::<String>());
}

#[test]
fn the_benchmark_checks_its_results_and_prints_both_columns() {
    let shown =
        outcome(&mut evenbeat(&["bench", "--backend", "sim", "--nodes", "500", "--data", "300KB"]))
            .expect(0, "")
            .stdout;
    let upload = shown.lines().find(|line| line.starts_with("upload of 293.0 KiB")).expect(&shown);
    assert!(upload.matches("GB/s").count() == 2 && shown.contains("came back intact"), "{shown}");
}

#[test]
fn the_benchmark_gives_json_of_the_parts_asked_for() {
    let mut bench = evenbeat(&["bench", "--backend", "sim", "--json", "--pairs", "2"]);
    bench.args(["--only", "copies", "--data", "300KB", "--round-trip", "100ms"]);
    let shown = outcome(&mut bench).expect(0, "came back intact").stdout;
    let json: serde_json::Value = serde_json::from_str(&shown).unwrap();
    assert_eq!((&json["version"], &json["round_trip_seconds"]), (&1.into(), &0.1.into()));
    let [up, down, lateness] = &json["rows"].as_array().unwrap()[..] else { panic!("{json}") };
    assert!(lateness["work"].as_str().unwrap().starts_with("lateness"), "{json}");
    for row in [up, down] {
        let number = |value: &serde_json::Value| value.as_f64().unwrap();
        let [least, most] = [0, 1].map(|end| number(&row["ratio_range"][end]));
        assert!(
            row["bytes"] == 300_000 && (least..=most).contains(&number(&row["ratio"])),
            "{row}"
        );
        assert!(number(&row["evenbeat_seconds"]) > 0.1, "no answer beats the round trip: {row}");
    }
}

#[test]
fn the_benchmark_gives_the_driver_the_environment_for_reserving_units() {
    let folder = tempfile::tempdir().unwrap();
    let driver = r#"#include <stdlib.h>
        __attribute__((constructor)) void tell(void) {
            exit(atoi(getenv("CUDA_DEVICE_MAX_CONNECTIONS")));
        }"#;
    std::fs::write(folder.path().join("driver.c"), driver).unwrap();
    let mut compiler = std::process::Command::new("cc");
    compiler.args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]);
    outcome(compiler.current_dir(&folder)).expect(0, "");
    let mut bench = evenbeat(&["bench", "--backend", "cuda", "--only", "cipher"]);
    bench.env("LD_LIBRARY_PATH", folder.path()).env("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    outcome(&mut bench).expect(32, "");
}
