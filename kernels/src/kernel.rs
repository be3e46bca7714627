//! The entry points.

/// One entry point of the built code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the `Builtin` of the same name")]
pub enum Kernel {
    NoOp,
    Progress,
    InstallKey,
    Seal,
    Open,
    CopyIn,
    CopyOut,
    Copy,
    Fill,
    Patch,
    Scan,
    Snapshot,
    Reduce,
    Announce,
}

impl Kernel {
    /// Every kernel, each at the index that `kernel as usize` gives.
    pub const ALL: [Self; 14] = [
        Self::NoOp,
        Self::Progress,
        Self::InstallKey,
        Self::Seal,
        Self::Open,
        Self::CopyIn,
        Self::CopyOut,
        Self::Copy,
        Self::Fill,
        Self::Patch,
        Self::Scan,
        Self::Snapshot,
        Self::Reduce,
        Self::Announce,
    ];

    /// Its symbol in the built code.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoOp => "evenbeat_no_op",
            Self::Progress => "evenbeat_progress",
            Self::InstallKey => "evenbeat_install_key",
            Self::Seal => "evenbeat_seal",
            Self::Open => "evenbeat_open",
            Self::CopyIn => "evenbeat_copy_in",
            Self::CopyOut => "evenbeat_copy_out",
            Self::Copy => "evenbeat_copy",
            Self::Fill => "evenbeat_fill",
            Self::Patch => "evenbeat_patch",
            Self::Scan => "evenbeat_scan",
            Self::Snapshot => "evenbeat_snapshot",
            Self::Reduce => "evenbeat_reduce",
            Self::Announce => "evenbeat_announce",
        }
    }
}
