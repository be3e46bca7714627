//! The code that is loaded. An instruction is decoded when it is first reached, and only then.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenbeat_codeobj::CodeObject;
use evenbeat_core::failure::FaultKind;

use crate::isa::{Context, Decoded, describe};
use crate::{Arch, Fault, Memory};

pub struct Code {
    pub arch: Arch,
    /// Each kernel's base and name, by the address of its descriptor.
    kernels: BTreeMap<u64, (u64, Arc<str>)>,
    texts: Vec<Text>,
    /// The text that was fetched from last.
    recent: usize,
}

/// A text that has more decoded instructions than this starts afresh.
const MOST_DECODED: usize = 1 << 20;

/// An executable segment.
struct Text {
    /// Where its code object is loaded.
    base: u64,
    start: u64,
    /// For each word, zero, or one more than the index of the instruction that starts there.
    slots: Vec<u32>,
    decoded: Vec<Decoded>,
}

impl Code {
    pub fn new(arch: Arch) -> Self {
        Self { arch, kernels: BTreeMap::new(), texts: Vec::new(), recent: 0 }
    }

    pub fn add(&mut self, object: &CodeObject, base: u64) {
        for kernel in &object.kernels {
            self.kernels.insert(base + kernel.descriptor_addr, (base, kernel.info.name[..].into()));
        }
        for segment in object.segments.iter().filter(|segment| segment.executable) {
            let start = base + segment.addr;
            let slots = vec![0; segment.bytes.len() / 4];
            self.texts.push(Text { base, start, slots, decoded: Vec::new() });
        }
    }

    pub fn remove(&mut self, base: u64) {
        self.kernels.retain(|_, (owner, _)| *owner != base);
        self.texts.retain(|text| text.base != base);
    }

    pub fn kernel_name(&self, descriptor: u64) -> Option<Arc<str>> {
        self.kernels.get(&descriptor).map(|(_, name)| name.clone())
    }

    #[inline]
    pub fn fetch(&mut self, pc: u64, context: &mut Context) -> Result<&Decoded, Fault> {
        let known = self.texts.get(self.recent).and_then(|text| Some(text.slots[text.word(pc)?]));
        let slot = match known {
            Some(slot @ 1..) => slot,
            _ => self.find(pc, context)?,
        };
        Ok(&self.texts[self.recent].decoded[slot as usize - 1])
    }

    /// Says where a fault happened: the address that a disassembly shows, and the instruction.
    pub fn locate(&self, pc: u64, memory: &Memory) -> String {
        let text = self.texts.iter().find(|text| text.word(pc).is_some());
        let Some(text) = text else { return "after a jump".into() };
        match describe(self.arch, &bytes_at(memory, pc)) {
            Ok(inst) => format!("{} at {:#x}", inst.name, pc - text.base),
            Err(_) => format!("at {:#x}", pc - text.base),
        }
    }

    #[cold]
    fn find(&mut self, pc: u64, context: &mut Context) -> Result<u32, Fault> {
        let mut texts = self.texts.iter_mut().enumerate();
        let found = texts.find_map(|(index, text)| Some((index, text.word(pc)?, text)));
        let (index, word, text) = found
            .ok_or_else(|| Fault::new(FaultKind::Address, format_args!("no code at {pc:#x}")))?;
        self.recent = index;
        if text.slots[word] == 0 {
            if text.decoded.len() == MOST_DECODED {
                text.slots = vec![0; text.slots.len()];
                text.decoded = Vec::new();
            }
            text.decoded.push(Decoded::new(self.arch, &bytes_at(context.memory, pc))?);
            text.slots[word] = text.decoded.len() as u32;
            context.usage.decoded += 1;
        }
        Ok(text.slots[word])
    }
}

impl Text {
    #[inline]
    fn word(&self, pc: u64) -> Option<usize> {
        let word = (pc.wrapping_sub(self.start) / 4) as usize;
        (word < self.slots.len() && pc.is_multiple_of(4)).then_some(word)
    }
}

/// The last instruction of a mapping may be a short one. A missing first word decodes as none.
fn bytes_at(memory: &Memory, pc: u64) -> [u8; 16] {
    let words = [0, 4, 8, 12].map(|at| memory.array(pc.wrapping_add(at)).unwrap_or([0xff; 4]));
    std::array::from_fn(|i| words[i / 4][i % 4])
}
