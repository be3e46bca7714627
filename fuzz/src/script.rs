//! An input as a list of steps: each is a byte for its kind, a 16-bit length, and that many bytes.

/// The most steps that are taken, so that no input is slow.
const STEPS: usize = 800;

/// The last step may be cut short.
pub fn steps(mut script: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let next = move || {
        let (&[kind, low, high], rest) = script.split_first_chunk()?;
        let bytes;
        (bytes, script) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        Some((kind, bytes))
    };
    std::iter::from_fn(next).take(STEPS)
}

pub fn append(script: &mut Vec<u8>, kind: u8, bytes: &[u8]) {
    script.push(kind);
    script.extend(u16::try_from(bytes.len()).expect("a seed's steps are short").to_le_bytes());
    script.extend(bytes);
}
