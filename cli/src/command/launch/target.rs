//! What `--ssh` and `--via` name, and the command for it. No shell reads any of it on this machine.

use std::path::Path;
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use evenbeat_core::failure::printable;

/// These outrank the user's config, since each would break a session or outlast it.
const SSH_OPTIONS: [&str; 6] = [
    // Sizes must follow from the schedule, and ciphertext gains nothing anyway.
    "Compression=no",
    // It uses a shared connection that is there, and leaves none behind.
    "ControlMaster=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
];

/// The far end reads these, and must not get the values of this end.
const NOT_INHERITED: [&str; 2] = ["SSH_CONNECTION", "SLURM_STEP_NUM_TASKS"];

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// With the command in place of `ssh`, if there is one.
    Ssh(Host, Option<Words>),
    Via(Words),
}

/// A destination of `ssh`.
#[derive(Clone, Debug, PartialEq)]
pub struct Host(String);

/// A command, split as a shell would with nothing expanded. It has at least one word.
#[derive(Clone, Debug, PartialEq)]
pub struct Words(Vec<String>);

impl Target {
    /// It runs `sh` at the far end. One plain word means the same to every login shell, and to none.
    pub fn command(&self) -> Command {
        let mut command = match self {
            Self::Ssh(host, ssh) => {
                let mut command = ssh_command(ssh);
                command.arg("-T").args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
                command.args(["--", &host.0]);
                command
            }
            Self::Via(words) => words.command(),
        };
        for name in NOT_INHERITED {
            command.env_remove(name);
        }
        command.arg("sh");
        command
    }

    /// What to call it, unless the config file has a name for it.
    pub fn name(&self) -> String {
        match self {
            Self::Ssh(host, _) => host.0.clone(),
            Self::Via(_) => self.program(),
        }
    }

    /// The command's name.
    pub fn program(&self) -> String {
        match self {
            Self::Ssh(_, None) => "ssh".into(),
            Self::Ssh(_, Some(words)) | Self::Via(words) => printable(file_name(&words.0[0])),
        }
    }

    /// The name or address that `ssh` connects to, after the user's config.
    pub fn ssh_hostname(&self) -> Option<String> {
        let Self::Ssh(host, ssh) = self else { return None };
        let mut command = ssh_command(ssh);
        let output = command.args(["-G", "--", &host.0]).stdin(Stdio::null()).output().ok()?;
        let settings = String::from_utf8_lossy(&output.stdout);
        settings.lines().find_map(|line| line.strip_prefix("hostname ")).map(Into::into)
    }

    /// Stands for a server's key in the keys of its stores, so that one place gets none of another's.
    /// The options of `srun` choose only among the nodes of one cluster, and change from job to job.
    pub fn store_scope(&self) -> String {
        match self {
            Self::Ssh(host, None) => format!("ssh\0{}", host.0),
            Self::Ssh(host, Some(ssh)) => format!("{}\0{}", ssh.0.join("\0"), host.0),
            Self::Via(Words(words)) => {
                let srun = words.iter().position(|word| file_name(word) == "srun");
                words[..srun.map_or(words.len(), |at| at + 1)].join("\0")
            }
        }
    }
}

impl Words {
    pub fn mention(&self, text: &str) -> bool {
        self.0.iter().any(|word| word.contains(text))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]);
        command
    }
}

impl FromStr for Host {
    type Err = Error;

    /// `ssh` may put a host into a `ProxyCommand`, which a shell reads, and old versions do not check it.
    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "expected a host, as `ssh` takes it");
        let is_option = text.split(['@', '/']).any(|part| part.starts_with('-'));
        ensure!(!is_option, "a host or user cannot start with `-`; options go in --ssh-command");
        let is_plain = |it: char| it.is_alphanumeric() || "@.-_:/%+=[]".contains(it);
        ensure!(
            text.chars().all(is_plain),
            "a host has no spaces, quotes or other signs of the shell; options go in --ssh-command"
        );
        Ok(Self(text.into()))
    }
}

impl FromStr for Words {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = shlex::split(text).context("a quote is not closed, or it ends with `\\`")?;
        ensure!(words.first().is_some_and(|word| !word.is_empty()), "expected a command");
        Ok(Self(words))
    }
}

fn ssh_command(ssh: &Option<Words>) -> Command {
    ssh.as_ref().map_or_else(|| Command::new("ssh"), Words::command)
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn via(text: &str) -> Target {
        Target::Via(text.parse().unwrap())
    }

    #[test]
    fn hosts_and_arguments_stay_text() {
        for host in ["gpu-box", "me@corp.example@10.0.0.1", "ssh://me@[fe80::1%eth0]:22"] {
            let command = Target::Ssh(host.parse().unwrap(), None).command();
            assert!(
                Vec::from_iter(command.get_args())
                    .ends_with(&["--", host, "sh"].map(AsRef::as_ref))
            );
        }
        for host in ["", "-oProxyCommand=x", "me@-x", "ssh://-x", "a b", "a;b", "$(a)", "a'", "a\n"]
        {
            assert!(host.parse::<Host>().is_err(), "{host}");
        }
        let command = via(r#"srun -J 'a "b' $(c);d e\ f"#).command();
        assert_eq!(Vec::from_iter(command.get_args()), ["-J", "a \"b", "$(c);d", "e f", "sh"]);
        assert!(["", "''", "a 'b"].iter().all(|text| text.parse::<Words>().is_err()));
    }

    #[test]
    fn stores_are_apart_for_each_place_and_the_same_for_each_job() {
        let scope = |text| via(text).store_scope();
        assert_eq!(scope("ssh a srun -t 5"), scope("ssh a srun --gres=gpu:2"));
        assert_ne!(scope("ssh a srun"), scope("ssh b srun"));
        assert_ne!(scope("kubectl exec -i a --"), scope("kubectl exec -i b --"));
    }
}
