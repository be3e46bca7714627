//! The store, with real files and processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Server, Steady, built, children, evenbeat, outcome, run_locally};

/// Has a `run` end with a program that loads code and checks an upload of 200 kB. Gives what was said.
#[track_caller]
fn once(command: &mut Command) -> String {
    outcome(command.arg("--").arg(built("examples/behave")).arg("once")).expect(0, "").stderr
}

/// The files that are so deep in a folder.
fn files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if depth > 0 { files(&path, depth - 1) } else { vec![path] }).collect()
}

#[test]
fn a_run_with_no_flags_stores_its_code_under_the_home_folder_until_it_is_cleared() {
    let home = TempDir::new().unwrap();
    let at_home = |mut command: Command| {
        command.env_remove("EVENBEAT_STORE").env_remove("XDG_CACHE_HOME").env("HOME", home.path());
        command
    };
    let run = |args: &[&str]| once(&mut at_home(run_locally(args)));
    let store =
        |args: &[&str]| outcome(at_home(evenbeat(&["store"])).args(args)).expect(0, "").stdout;
    assert!(run(&[]).contains("the store was cold, and grew by 1.0 MiB: at most 1.0 bits"));
    assert!(run(&["--keep", "a"]).contains("the store was cold, and grew by 1.0 MiB"));
    let said = run(&["--keep", "a"]);
    assert!(!said.contains("store"), "{said}");
    let listed = store(&["list"]);
    assert!(listed.contains("  code ") && listed.contains("  --keep a, GPU 0 "), "{listed}");
    assert!(listed.ends_with("2.0 MiB in all\n"), "{listed}");

    let root = home.path().join(".cache/evenbeat/store");
    for pack in files(&root, 2).iter().filter(|path| !path.ends_with("manifest")) {
        fs::write(pack, vec![0; pack.metadata().unwrap().len() as usize]).unwrap();
    }
    let said = run(&["--keep", "a"]);
    assert!(said.matches("failed to verify").count() == 2 && said.contains("by 2.0 MiB"), "{said}");

    assert!(store(&["clear", "--keep", "a"]).ends_with("1.0 MiB removed\n"));
    assert!(store(&["clear"]).contains("  code "));
    assert_eq!((store(&["list"]), files(&root, 1)), ("0 B in all\n".into(), Vec::new()));
}

#[test]
fn another_file_with_the_name_of_the_local_key_is_left_alone() {
    let folder = TempDir::new().unwrap();
    let key = folder.path().join("local.key");
    fs::write(&key, "not ours").unwrap();
    let said = once(&mut run_locally(&["--store", folder.path().to_str().unwrap()]));
    assert!(said.contains("nothing will be stored") && said.contains("local.key"), "{said}");
    assert_eq!(fs::read_to_string(&key).unwrap(), "not ours");
}

#[test]
fn a_server_keeps_each_clients_names_within_its_limit_and_lets_him_list_and_clear_them() {
    let server = Server::start(&["--store-limit", "5MiB", "--allow-mode", "wire"]);
    let run = |args: &[&str]| once(&mut server.run(&server.address, args));
    let store = |args: &[&str]| {
        let mut command = evenbeat(&["store"]);
        command.args(args).args(["--server", &server.address, "--server-key", &server.public]);
        outcome(command.arg("--key").arg(server.folder.path().join("client"))).expect(0, "").stdout
    };
    assert!(run(&["--keep", "a"]).contains("grew by 2.0 MiB"));
    assert!(run(&["--keep", "b"]).contains("grew by 1.0 MiB"));
    assert!(!run(&["--keep", "a", "--mode", "wire"]).contains("grew"));
    assert!(run(&["--keep", "c"]).contains("grew by 1.0 MiB"));
    // It starts only once the session before it has written its stores.
    assert!(!run(&[]).contains("grew"));
    let listed = store(&["list"]);
    let has = |name| listed.contains(&format!("--keep {name},"));
    assert!(has("a") && !has("b") && has("c"), "{listed}");
    assert!(store(&["clear", "--code"]).ends_with("1.0 MiB removed\n"));
    assert!(store(&["list"]).ends_with("2.0 MiB in all\n"));
    outcome(&mut server.run(&server.address, &["--keep", "../a", "true"]))
        .expect(2, "letters, digits");
}

#[test]
fn what_a_client_had_sent_before_it_was_killed_is_stored() {
    let mut server = Server::start(&[]);
    let steady = Steady::start(&server, &server.address, &["--keep", "a", "--grace", "100ms"]);
    children(steady.run.pid())
        .into_iter()
        .for_each(|child| _ = rustix::process::kill_process(child, Signal::KILL));
    server.process.await_message("the session broke off");
    // It starts only once that session has written its stores.
    assert!(!once(&mut server.run(&server.address, &[])).contains("grew"));
    let listed = outcome(evenbeat(&["store", "list", "--store"]).arg(server.store())).stdout;
    assert!(listed.contains("  code ") && listed.contains("--keep a,"), "{listed}");
}

#[test]
fn a_store_that_cannot_be_made_is_named_and_the_program_runs() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    let said = once(run_locally(&["--store"]).arg(file.join("store")));
    assert!(said.contains("warning: nothing will be stored in"), "{said}");
    let said = once(&mut run_locally(&["--keep", "a", "--store", "off"]));
    assert!(said.contains("the server has no store, so it keeps nothing"), "{said}");
}
