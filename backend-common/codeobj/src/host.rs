//! The GPU code within a host executable or library.

use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use crate::bundle::targets;
use crate::length::image_len;
use crate::{Error, Target};

/// The targets that a host executable or library carries code for, each once. It is empty if the
/// file has no `.hip_fatbin` section.
pub fn host_targets(executable: &[u8]) -> Result<Vec<Target>, Error> {
    let header = FileHeader64::<LittleEndian>::parse(executable)?;
    let sections = header.sections(LittleEndian, executable)?;
    let Some((_, section)) = sections.section_by_name(LittleEndian, b".hip_fatbin") else {
        return Ok(Vec::new());
    };
    let mut rest = section.data(LittleEndian, executable)?;
    let mut found = Vec::new();
    // The linker joins one bundle for each source file, with zeros between them.
    while let Some(start) = rest.iter().position(|&byte| byte != 0) {
        rest = &rest[start..];
        let len = image_len(|len| rest.get(..len))?;
        let (image, after) = rest.split_at_checked(len).ok_or_else(Error::truncated)?;
        for target in targets(image)? {
            if !found.contains(&target) {
                found.push(target);
            }
        }
        rest = after;
    }
    Ok(found)
}
