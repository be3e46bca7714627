//! Under a resource limit, a command works or names the limit, and leaves no file in part. A limit
//! on a file's size stands in for a full disk.

use std::fs;

use rustix::process::Resource;

use crate::harness::{Server, built, evenbeat, limited, outcome, run_locally};

const SMALL: u64 = 1000 << 10;

#[test]
fn a_soft_limit_on_files_holds_for_the_program_alone() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#""$0" once && ulimit -S -f && head -c 2000000 /dev/zero >large"#;
    let mut run = run_locally(&["--", "bash", "-c", script]);
    run.arg(built("examples/behave")).current_dir(&folder);
    let done = outcome(limited(&mut run, Resource::Fsize, SMALL, None));
    assert!(done.stdout.ends_with("1000\n"), "{done:?}");
    assert_eq!(fs::metadata(folder.path().join("large")).unwrap().len(), SMALL);
    assert!(!done.status.success() && !done.stderr.contains("evenbeat: error"), "{done:?}");
}

#[test]
fn a_hard_limit_that_stops_a_session_is_named() {
    for (what, most, words) in [
        (Resource::Fsize, SMALL, "`ulimit -f` allows 1000 KiB"),
        (Resource::Nofile, 12, "`ulimit -n 12`"),
        (Resource::Data, 8 << 20, "`ulimit -d 8192`"),
        (Resource::As, 100 << 20, "`ulimit -v 102400`"),
    ] {
        let mut run = run_locally(&["--", "true"]);
        outcome(limited(&mut run, what, most, Some(most))).expect(125, words);
    }
}

#[test]
fn a_server_outlives_such_a_limit_and_names_it_at_both_ends() {
    let mut server =
        Server::start_with(&[], |command| limited(command, Resource::Fsize, SMALL, Some(SMALL)));
    for _ in 0..2 {
        outcome(&mut server.run(&server.address, &["--", "true"])).expect(125, "`ulimit -f`");
        server.process.await_message("`ulimit -f` allows 1000 KiB");
    }
}

#[test]
fn a_file_that_cannot_be_written_is_absent_or_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let write = |words: &str, most| {
        let mut command = evenbeat(&words.split(' ').collect::<Vec<_>>());
        outcome(limited(command.current_dir(&folder), Resource::Fsize, most, Some(most)))
    };
    let left = || folder.path().read_dir().unwrap().count();
    for most in [0, 10] {
        let refused = write("keygen --out key", most).expect(1, "key: File too large");
        assert_eq!((left(), &*refused.stdout), (0, ""));
    }
    let audit = "audit --victim bfs --trials 40 --no-control";
    write(&format!("{audit} --html page"), 10).expect(2, "cannot write \"page\"");
    assert_eq!(left(), 0);
    fs::write(folder.path().join("found"), "before").unwrap();
    write(&format!("{audit} --json found"), 10).expect(2, "cannot write \"found\"");
    assert_eq!((left(), fs::read(folder.path().join("found")).unwrap()), (1, b"before".into()));
    write(&format!("{audit} --keep kept"), 10).expect(2, "File too large");
    write(&format!("{audit} --keep kept"), 1 << 30).expect(0, "");
}
