//! What a running server and its worker are refused, as a library inside each finds it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::harness::{
    Running, Server, Steady, backend, built, children, evenbeat, keygen, outcome, run_locally,
};

const EVERYTHING: &str = "may: secret store chmod tcp udp unix fork memory";

/// `try_access.c`, and the files that it tries.
struct Probe(TempDir);

impl Probe {
    fn new() -> Self {
        let probe = Self(TempDir::new().unwrap());
        for folder in ["library", "store"] {
            fs::create_dir(probe.file(folder)).unwrap();
        }
        for file in ["secret", "store/other"] {
            fs::write(probe.file(file), "").unwrap();
        }
        fs::write(probe.file("try.c"), include_str!("../support/try_access.c")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "try.c", "-ldl", "-o", "library/try.so"]);
        outcome(cc.current_dir(&probe.0)).expect(0, "");
        probe
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn load_into<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs([
            ("LD_PRELOAD", self.file("library/try.so")),
            ("EVENBEAT_SANDBOX_PATHS", self.file("library")),
            ("EVENBEAT_STORE", self.file("store")),
            ("TRY_SECRET", self.file("secret")),
            ("TRY_STORE", self.file("store/other")),
        ])
    }

    fn ask(&self, process: Pid) -> String {
        self.ask_thread(process, process.as_raw_pid())
    }

    fn ask_thread(&self, process: Pid, thread: i32) -> String {
        // SAFETY: the call takes only numbers.
        let sent =
            unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw_pid(), thread, libc::SIGUSR2) };
        assert_eq!(sent, 0);
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let answer = fs::read_to_string(self.file(&format!("library/try.so.{process}")));
            if let Some(line) = answer.unwrap().strip_suffix('\n') {
                return line.into();
            }
            assert!(Instant::now() < deadline, "process {process} never answered");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// What a server warns of as it starts, and what it and its worker may do while a session runs.
    fn serve(&self, variables: &[(&str, &str)]) -> (Vec<String>, [String; 2]) {
        let folder = TempDir::new().unwrap();
        let [client, public] = ["client", "server"].map(|name| keygen(&folder.path().join(name)));
        let mut serve = evenbeat(&["serve", "--listen=127.0.0.1:0", "--backend", &backend()]);
        serve
            .args(["--arena=64MiB", "--allow", &client, "--key"])
            .arg(folder.path().join("server"));
        let process = Running::start(self.load_into(&mut serve).envs(variables.iter().copied()));
        let mut said = Vec::new();
        let address = loop {
            let line = process.messages.recv().unwrap_or_else(|_| panic!("{said:?}"));
            match line.split_once("listening on ") {
                Some((_, address)) => break address.into(),
                None => said.push(line),
            }
        };
        let server = Server { process, address, public, folder, client };
        let program = Steady::start(&server, &server.address, &["--keep=name"]);
        let [worker] = children(server.process.pid())[..] else { panic!("not one worker") };
        let answers = [server.process.pid(), worker].map(|process| self.ask(process));
        program.finish();
        said.extend(server.process.messages.try_iter().filter(|line| line.contains("sandbox")));
        (said, answers)
    }
}

/// Says so if this kernel cannot show a refusal.
fn has_sandbox() -> bool {
    evenbeat_sandbox::missing().inspect(|missing| eprintln!("skipped: {missing}")).is_none()
}

#[test]
fn a_server_and_its_worker_are_refused_what_they_get_without_the_sandbox_and_live_on() {
    let probe = Probe::new();
    let (said, answers) = probe.serve(&[("EVENBEAT_SANDBOX", "off")]);
    assert!(matches!(&said[..], [line] if line.ends_with("have no sandbox")), "{said:?}");
    assert_eq!(answers, [EVERYTHING; 2]);
    if has_sandbox() {
        assert_eq!(probe.serve(&[]), (vec![], ["may: store udp fork".into(), "may:".into()]));
    }
}

#[test]
fn the_worker_of_a_runs_own_server_is_confined_and_the_program_is_not() {
    let probe = Probe::new();
    let mut command = run_locally(&["--arena=64MiB", "--keep=name", "--"]);
    command.arg(built("examples/behave")).arg("steady").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut run = Running::start(probe.load_into(&mut command));
    run.await_message("round ");
    let (daemon, program): (Vec<_>, Vec<_>) =
        children(run.pid()).into_iter().partition(|&child| !children(child).is_empty());
    if has_sandbox() {
        assert_eq!(probe.ask(children(daemon[0])[0]), "may:");
    }
    assert_eq!(probe.ask(program[0]), EVERYTHING);
    run.child.stdin.take();
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn a_server_that_a_command_starts_is_confined_even_in_the_thread_that_reads_its_input() {
    let probe = Probe::new();
    let mut command = evenbeat(&["run", "--via=env", "--backend", &backend(), "--arena=64MiB"]);
    command.env("HOME", probe.file("")).env("XDG_CONFIG_HOME", probe.file("config"));
    command.env("PATH", format!("{}:/usr/bin:/bin", built("").display()));
    command.arg(built("examples/behave")).arg("steady").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut run = Running::start(probe.load_into(&mut command));
    run.await_message("round ");
    let mut family = vec![run.pid()];
    let server = loop {
        let process = family.pop().unwrap();
        if fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap().contains("\0launched\0")
        {
            break process;
        }
        family.extend(children(process));
    };
    if has_sandbox() {
        let threads = fs::read_dir(format!("/proc/{server}/task")).unwrap().flatten();
        let name = |thread: &fs::DirEntry| fs::read_to_string(thread.path().join("comm"));
        let carriers = threads.filter(|it| name(it).is_ok_and(|name| name == "evenbeat-carry\n"));
        let reader = carriers.map(|it| it.file_name().to_str().unwrap().parse().unwrap()).min();
        assert_eq!(probe.ask_thread(server, reader.unwrap()), "may: store tcp udp fork");
        assert_eq!(probe.ask(children(server)[0]), "may:");
    }
    run.child.stdin.take();
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn no_data_passes_and_no_kept_store_opens_unless_the_client_has_the_workers_own_public_key() {
    let probe = Probe::new();
    let upload = |variables: &[(&str, &str)]| {
        let mut run = run_locally(&["--arena=64MiB", "--keep=name", "--"]);
        run.arg(built("examples/behave")).args(["upload", "2000000"]);
        outcome(probe.load_into(&mut run).envs(variables.iter().copied()))
    };
    upload(&[]).expect(0, "was cold");
    let spoilt = upload(&[("WRONG_SHARE", "1")]).expect(1, "store of uploads failed to verify");
    assert!(spoilt.stderr.contains("integrity failure"), "{spoilt:#?}");
}

#[test]
fn a_key_that_workers_could_read_is_named_and_the_working_folder_is_not_theirs() {
    let folder = TempDir::new().unwrap();
    let client = keygen(&folder.path().join("key"));
    let first_line = |libraries: &std::path::Path| {
        let mut serve = evenbeat(&["serve", "--listen=127.0.0.1:0", "--backend=sim", "--key=key"]);
        serve.args(["--allow", &client]).current_dir(&folder).env("LD_LIBRARY_PATH", libraries);
        let server = Running::start(&mut serve);
        server.messages.iter().find(|line| !line.contains("this kernel")).unwrap()
    };
    assert!(first_line(".:".as_ref()).contains("listening on"));
    assert!(first_line(folder.path()).contains("workers can read all in"));
}

#[test]
fn a_server_that_may_write_in_proc_cannot_write_the_kernels_settings_or_says_so() {
    let is_writable = |root: &str| {
        let setting = format!("{root}/proc/sys/kernel/core_pattern");
        rustix::fs::access(setting, rustix::fs::Access::WRITE_OK).is_ok()
    };
    if !(has_sandbox() && is_writable("")) {
        return eprintln!("skipped: only root could, outside a container");
    }
    let folder = TempDir::new().unwrap();
    let client = keygen(&folder.path().join("key"));
    let mut serve = evenbeat(&["serve", "--listen=127.0.0.1:0", "--backend=sim", "--key=key"]);
    serve.args(["--allow", &client]).current_dir(&folder).env("EVENBEAT_SANDBOX_PATHS", "/proc");
    let server = Running::start(&mut serve);
    let has_warned = server.messages.recv().unwrap().contains("can leave the sandbox");
    assert!(has_warned || !is_writable(&format!("/proc/{}/root", server.pid())));
    assert!(is_writable(""));
}

#[test]
fn a_kernel_with_neither_landlock_nor_seccomp_serves_and_is_named_once() {
    let (said, answers) = Probe::new().serve(&[("OLD_KERNEL", "1")]);
    assert!(matches!(&said[..], [line] if line.contains("neither Landlock nor")), "{said:?}");
    assert_eq!(answers, [EVERYTHING; 2]);
}

#[test]
fn a_server_outlives_the_replacement_of_its_list_of_keys_and_of_its_own_file() {
    let [folder, keys] = [(); 2].map(|()| TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let [binary, list] = [folder.path().join("evenbeat"), keys.path().join("allowed")];
    // A copy that this process wrote could still be open in another test's child, and would not run.
    outcome(Command::new("cp").arg(built("evenbeat")).arg(&binary)).expect(0, "");
    fs::write(&list, "").unwrap();
    let [client, public] = ["client", "server"].map(|name| keygen(&folder.path().join(name)));
    let mut serve = Command::new(&binary);
    serve.args(["serve", "--listen=localhost:0", "--backend=sim", "--store=off", "--allow-file"]);
    let mut process =
        Running::start(serve.arg(&list).arg("--key").arg(folder.path().join("server")));
    let address = process.await_message("listening on");
    fs::remove_file(binary).unwrap();
    fs::write(keys.path().join("draft"), &client).unwrap();
    fs::rename(keys.path().join("draft"), list).unwrap();
    process.signal(Signal::HUP);
    process.await_message("are now 1 in number");
    let server = Server { process, address, public, folder, client };
    outcome(&mut server.run(&server.address, &["--duration=100ms", "true"])).expect(0, "");
}
