//! In place of the reading of a program's files, which no model's process names.

use evenbeat_core::client::ProcessId;

use super::shared::Shared;

#[derive(Default)]
pub struct FileCache {}

#[derive(Default)]
pub struct FileReader {}

impl FileReader {
    pub(super) fn read<Path>(
        &mut self,
        _: &Shared,
        _: Option<ProcessId>,
        _: &[Path],
        _: impl Fn() -> bool,
    ) {
        unreachable!()
    }
}
