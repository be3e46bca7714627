//! `evenbeat status`, the readings in ROCm's tools, and `run --trace`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use super::{HIPCC, Ran, build, in_session_with, scratch};

const EVENBEAT: &str = env!("CARGO_BIN_EXE_evenbeat");

static WATCHED: LazyLock<PathBuf> = LazyLock::new(|| build(HIPCC, "watched.hip", "watched"));

#[test]
fn status_and_rocm_smi_show_a_busy_gpu_and_its_process() {
    let script = format!(
        "for try in $(seq 600); do {EVENBEAT} status | grep -q 100% && break; sleep 0.1; done
         {EVENBEAT} status; echo $PPID
         rocm-smi --showuse --showpower --showtemp --showgpuclocks --showpids --json || [ $? = 2 ]"
    );
    for mode in ["encrypted", "baseline"] {
        let mut command = in_session_with(&["--arena=1GiB", "--mode", mode], &*WATCHED);
        let ran = Ran::of(command.arg(&script)).succeeded();
        let lines = ran.out.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        let [_, gpu, _, _, user, pid, json] = &Vec::from_iter(lines)[..] else {
            panic!("{ran:#?}")
        };
        let wanted = "0 evenbeat simulated gfx90a gfx90a 32MiB / 1024MiB 100% 80C 300W / 300W";
        assert!(gpu.starts_with(wanted), "{ran:#?}");
        assert_eq!(*user, format!("0 {pid} 32MiB {}", WATCHED.display()));
        let smi: Value = serde_json::from_str(json).unwrap();
        let fields = [
            "GPU use (%)",
            "Temperature (Sensor junction) (C)",
            "Average Graphics Package Power (W)",
        ];
        assert_eq!(fields.map(|name| &smi["card0"][name]), ["100", "80.0", "300.0"], "{smi}");
        let user = smi["system"][format!("PID{pid}")].as_str();
        assert!(user.is_some_and(|it| it.starts_with("watched, 1, 33554432,")), "{smi}");
    }
}

#[test]
fn status_says_when_there_is_no_session() {
    let output =
        Command::new(EVENBEAT).arg("status").env_remove("EVENBEAT_SESSION").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("there is no session"));
}

#[test]
fn a_trace_has_each_processes_kernels_copies_and_waits() {
    let file = tempfile::NamedTempFile::new_in(scratch()).unwrap();
    let mut command = in_session_with(&["--trace", file.path().to_str().unwrap()], "sh");
    Ran::of(command.args(["-c", r#""$0" & "$0" && wait $!"#]).arg(&*WATCHED)).succeeded();
    let events: Vec<Value> = serde_json::from_reader(file.reopen().unwrap()).unwrap();
    let processes = Vec::from_iter(events.iter().filter(|it| it["args"]["name"] == "watched"));
    assert_eq!(processes.len(), 2);
    for process in processes {
        let of = |category: &str| {
            Vec::from_iter(
                events.iter().filter(|it| it["pid"] == process["pid"] && it["cat"] == category),
            )
        };
        let names =
            |category| Vec::from_iter(of(category).iter().map(|it| it["name"].as_str().unwrap()));
        assert_eq!(names("kernel"), ["add<1>", "add<1>", "add<1>", "add<-3>"]);
        assert_eq!(names("copy"), ["copy to the GPU", "copy from the GPU"]);
        assert_eq!(Vec::from_iter(of("copy").iter().map(|it| &it["args"]["bytes"])), [256, 128]);
        assert_eq!(names("mark"), ["profiler start", "profiler stop"]);
        // On a busy machine the GPU may be done before the program comes to wait.
        let causes =
            ["the session's client", "code to load", "add<-3>", "copy ", "the bytes of a copy"];
        let is_known =
            |name: &&str| causes.iter().any(|it| name.starts_with(&format!("wait for {it}")));
        assert!(names("wait").iter().all(is_known), "{:?}", names("wait"));
        let is_on_gpu = |name: &&str| name.contains("add<-3>") || name.contains("copy from");
        assert!(names("wait").iter().any(is_on_gpu), "{:?}", names("wait"));
        let nanoseconds =
            |event: &Value, key: &str| (event[key].as_f64().unwrap() * 1e3).round() as u64;
        for pair in of("kernel").windows(2) {
            assert!(
                nanoseconds(pair[0], "ts") + nanoseconds(pair[0], "dur")
                    <= nanoseconds(pair[1], "ts") + 2
            );
        }
    }
}
