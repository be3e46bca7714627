//! A real `ssh -L` across the link, to an `sshd` that has keys and a configuration of its own.

use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::link::{Link, SERVER};
use crate::process::Process;

const PORT: &str = "2222";

pub struct Tunnel {
    /// The near end, on the client's loopback.
    pub address: String,
    _processes: [Process; 2],
    _folder: TempDir,
}

impl Tunnel {
    /// `target` is an address in the server's namespace.
    pub fn open(link: &Link, target: &str) -> Result<Self> {
        if rustix::process::geteuid().is_root() {
            // The empty folder in which it confines itself, which its service would have made.
            std::fs::create_dir_all("/run/sshd")?;
        }
        let folder = TempDir::new()?;
        let path = folder.path().display();
        let output = |mut command: Command, args: &[&str]| {
            let output = command.args(args).current_dir(&folder).output();
            let output =
                output.with_context(|| format!("cannot start {:?}", command.get_program()))?;
            ensure!(output.status.success(), "{output:?}");
            Ok(String::from_utf8(output.stdout)?)
        };
        for key in ["host", "client"] {
            output(link.server.command("ssh-keygen"), &["-t", "ed25519", "-N", "", "-f", key])?;
        }
        let name = output(link.server.command("id"), &["-un"])?;
        let host_key = std::fs::read_to_string(folder.path().join("host.pub"))?;
        std::fs::write(folder.path().join("known"), format!("[{SERVER}]:{PORT} {host_key}"))?;

        // With -d it serves one connection, in the process that we can end.
        let mut sshd = link.server.command("/usr/sbin/sshd");
        sshd.args(["-d", "-e", "-f", "/dev/null", "-p", PORT, "-h", &format!("{path}/host")]);
        sshd.args(options(&[
            &format!("ListenAddress={SERVER}"),
            &format!("AuthorizedKeysFile={path}/client.pub"),
            &format!("PermitOpen={target}"),
            "AuthenticationMethods=publickey",
            "ForceCommand=/bin/false",
            "StrictModes=no",
            "PidFile=none",
        ]));
        let mut sshd = Process::start(sshd).context("this needs openssh-server")?;
        sshd.await_words("Server listening")?;

        let address =
            link.client.enter(|| TcpListener::bind("127.0.0.1:0")?.local_addr())?.to_string();
        let mut ssh = link.client.command("ssh");
        ssh.args(["-v", "-N", "-F", "none", "-p", PORT, "-i", &format!("{path}/client")]);
        ssh.args(options(&[
            &format!("UserKnownHostsFile={path}/known"),
            "GlobalKnownHostsFile=/dev/null",
            "IdentityAgent=none",
            "BatchMode=yes",
            "ExitOnForwardFailure=yes",
        ]));
        ssh.args(["-L", &format!("{address}:{target}"), "-l", name.trim(), &SERVER.to_string()]);
        let mut ssh = Process::start(ssh)?;
        ssh.await_words("Entering interactive session")
            .with_context(|| format!("sshd said:\n{}", sshd.said()))?;
        Ok(Self { address, _processes: [ssh, sshd], _folder: folder })
    }
}

fn options<'a>(options: &[&'a str]) -> Vec<&'a str> {
    options.iter().flat_map(|option| ["-o", option]).collect()
}
