//! A machine with no evenbeat: a real `sshd` on loopback, with keys and a home folder of its own.

use std::fs;
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use tempfile::TempDir;

use super::{command_line, descendants, user_in};
use crate::harness::{Running, backend, built, outcome};

/// The client's config calls this `open`. As `closed` it is behind a forwarded port of 127.0.0.1, like a
/// rented container, and no other port there leads to it.
const ADDRESS: &str = "127.0.0.2";

pub struct Host {
    sshd: Running,
    folder: TempDir,
    /// Its servers listen on this number, but on 127.0.0.1 nothing ever answers there.
    firewall: TcpListener,
    /// One for each connection to `closed`, once it has ended.
    pub forwarded: Receiver<Forwarded>,
}

#[derive(Debug)]
pub struct Forwarded {
    /// Up and down.
    pub bytes: [u64; 2],
    pub lasted: Duration,
}

impl Host {
    pub fn start() -> Self {
        if rustix::process::geteuid().is_root() {
            // The empty folder in which it confines itself, which its service would have made.
            fs::create_dir_all("/run/sshd").unwrap();
        }
        let folder = TempDir::new().unwrap();
        let path = folder.path().display();
        let file = |name: &str| folder.path().join(name);
        for key in ["host", "client", "stranger"] {
            let mut keygen = Command::new("ssh-keygen");
            outcome(keygen.args(["-t", "ed25519", "-N", "", "-f"]).arg(file(key))).expect(0, "");
        }
        ["home", "tmp", "bin"].iter().for_each(|name| fs::create_dir(file(name)).unwrap());
        // The numbers that are held on 127.0.0.1 are used at the other address, so no test has the same.
        let [forwarder, firewall] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let port = forwarder.local_addr().unwrap().port();
        let settings = format!(
            "ListenAddress {ADDRESS}:{port}\nHostKey {path}/host\nAuthorizedKeysFile {path}/client.pub\n\
             AuthenticationMethods publickey\nStrictModes no\nPidFile none\nPermitUserRC no\n\
             SetEnv HOME={path}/home TMPDIR={path}/tmp PATH={path}/bin:/usr/bin:/bin\n\
             ForceCommand echo Welcome; printf 'to \\377 this'; echo Be nice >&2; exec $SSH_ORIGINAL_COMMAND\n"
        );
        fs::write(file("sshd_config"), settings).unwrap();
        let mut sshd = Command::new("/usr/sbin/sshd");
        sshd.args(["-D", "-e", "-f"]).arg(file("sshd_config")).stdin(Stdio::null());
        let mut sshd = Running::start(&mut sshd);
        sshd.await_message("Server listening");

        let host_key = fs::read_to_string(file("host.pub")).unwrap();
        fs::write(file("known"), format!("host {host_key}")).unwrap();
        // The last five would each spoil a session.
        let config = format!(
            "Host closed\nHostName 127.0.0.1\n\
             Host refused\nIdentityFile {path}/stranger\n\
             Host unknown\nHostKeyAlias unknown\n\
             Host * !refused\nIdentityFile {path}/client\n\
             Host *\nHostName {ADDRESS}\nPort {port}\nHostKeyAlias host\nIdentityAgent none\n\
             UserKnownHostsFile {path}/known\nGlobalKnownHostsFile /dev/null\nControlPath {path}/master\n\
             ControlMaster auto\nControlPersist 60\nCompression yes\nRequestTTY force\nRemoteCommand false\n"
        );
        fs::write(file("ssh_config"), config).unwrap();
        let (sender, forwarded) = mpsc::channel();
        thread::spawn(move || {
            for client in forwarder.incoming() {
                let _ = sender.send(forward(&client?, &TcpStream::connect((ADDRESS, port))?));
            }
            io::Result::Ok(())
        });
        Self { sshd, folder, firewall, forwarded }
    }

    /// Puts evenbeat on its `PATH`, which spares a test the copy.
    pub fn install(self) -> Self {
        symlink(built("evenbeat"), self.path("bin/evenbeat")).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The user's command.
    pub fn evenbeat(&self, args: &[&str]) -> Command {
        user_in(self.folder.path(), args)
    }

    /// The value for `--ssh-command`.
    pub fn ssh(&self) -> String {
        format!("ssh -F {}", self.path("ssh_config").display())
    }

    /// A subcommand, with `--ssh` to one of this host's names.
    pub fn with_ssh(&self, subcommand: &[&str], name: &str) -> Command {
        let mut command = self.evenbeat(subcommand);
        command.args(["--ssh", name, "--ssh-command", &self.ssh(), "--direct"]);
        command.arg(self.firewall.local_addr().unwrap().port().to_string());
        command
    }

    pub fn run(&self, name: &str) -> Command {
        self.with_ssh(&["run", "--backend", &backend()], name)
    }

    /// All that run on it for its users, those that have outlived their login too.
    pub fn processes(&self) -> Vec<Pid> {
        let home = format!("HOME={}", self.path("home").display());
        let orphan = |entry: fs::DirEntry| {
            let process = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            // Only root may read a server's environment, but its arguments name its binary.
            let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
            let line = command_line(process);
            let is_server = line.starts_with(self.folder.path().to_str()?);
            (is_server || String::from_utf8_lossy(&environment).contains(&home)).then_some(process)
        };
        let orphans = fs::read_dir("/proc").unwrap().flatten().filter_map(orphan);
        orphans.chain(descendants(self.sshd.pid())).collect()
    }
}

fn forward(client: &TcpStream, server: &TcpStream) -> Forwarded {
    let began = Instant::now();
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = to.set_nodelay(true);
        let mut room = vec![0; 64 << 10];
        let mut bytes = 0;
        while let Ok(len @ 1..) = io::Read::read(&mut from, &mut room) {
            bytes += len as u64;
            let _ = io::Write::write_all(&mut to, &room[..len]);
        }
        let _ = to.shutdown(Shutdown::Write);
        bytes
    };
    let bytes = thread::scope(|scope| {
        let down = scope.spawn(|| copy(server, client));
        [copy(client, server), down.join().unwrap()]
    });
    Forwarded { bytes, lasted: began.elapsed() }
}
