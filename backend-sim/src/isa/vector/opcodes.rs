//! Gathers every vector opcode into one table.

use std::sync::LazyLock;

use super::table::{Op, Table};
use super::{compare, convert, integer, packed, real};
use crate::Arch;

/// Looks an opcode up by its number in the VOP3 encoding.
pub fn find(arch: Arch, code: u32) -> Option<&'static Op> {
    static OPS: LazyLock<Vec<Op>> = LazyLock::new(|| {
        let mut table = Table(Vec::new());
        for fill in [integer::fill, real::fill, convert::fill, compare::fill, packed::fill] {
            fill(&mut table);
        }
        table.0.sort_by_key(|op| op.code);
        table.0
    });
    let candidates = OPS[OPS.partition_point(|op| op.code < code)..].iter();
    let mut same_code = candidates.take_while(|op| op.code == code);
    same_code.find(|op| op.targets.contains(&arch))
}
