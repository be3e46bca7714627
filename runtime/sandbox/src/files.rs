//! The paths that a process keeps, by Landlock.
//!
//! A rule is tied to an inode and not to a name. So a file that will be replaced needs a rule for its
//! folder, and a folder that is removed and made again is lost.

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope, make_bitflags,
};

use crate::{Role, Sandbox};

/// That of Linux 6.12. An older kernel enforces the part that it knows.
const VERSION: ABI = ABI::V6;

/// What may be done with a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Read files by their names.
    Read,
    /// List folders.
    List,
    /// Both, and run programs.
    Load,
    /// Read, write and control the files or devices that are there.
    Use,
    /// Read, write, make and remove plain files and folders.
    Own,
}

impl Access {
    fn rights(self) -> BitFlags<AccessFs> {
        let write = make_bitflags!(AccessFs::{ReadFile | ReadDir | WriteFile | Truncate});
        match self {
            Self::Read => AccessFs::ReadFile.into(),
            Self::List => AccessFs::ReadDir.into(),
            Self::Load => AccessFs::from_read(VERSION),
            Self::Use => write | AccessFs::IoctlDev,
            Self::Own => {
                write
                    | make_bitflags!(AccessFs::{MakeReg | MakeDir | RemoveFile | RemoveDir | Refer})
            }
        }
    }
}

pub(crate) fn is_supported() -> bool {
    const ASK_VERSION: libc::c_uint = 1;
    // SAFETY: with that flag, the call reads no memory and changes nothing.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) > 0 }
}

pub(crate) fn restrict(sandbox: &Sandbox) -> Result<(), RulesetError> {
    let scopes = match sandbox.role {
        // It learns of other sessions' cores from their abstract sockets.
        Role::Server { .. } => Scope::Signal.into(),
        Role::Worker => Scope::from_all(VERSION),
    };
    let mut limits =
        Ruleset::default().handle_access(AccessFs::from_all(VERSION))?.scope(scopes)?;
    if !matches!(sandbox.role, Role::Server { connects: true, .. }) {
        limits = limits.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut rules = limits.create()?;
    for (path, access) in &sandbox.paths {
        let Ok(file) = PathFd::new(path) else { continue };
        rules = rules.add_rule(PathBeneath::new(&file, access.rights()))?;
        // Under /proc, a name gets a new inode once nothing holds the old one.
        if path.starts_with("/proc/self/task") {
            std::mem::forget(file);
        }
    }
    rules.restrict_self().map(drop)
}
