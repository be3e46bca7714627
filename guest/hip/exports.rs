//! Reads `exports.txt`, for the build script and for the tests that check what it made.

/// A symbol of the library.
pub struct Export {
    pub name: &'static str,
    pub version: &'static str,
    /// If it is refused, its result as a C expression.
    pub refusal: Option<&'static str>,
}

/// `hipErrorNotSupported`.
pub const NOT_SUPPORTED: &str = "801";

pub fn all() -> Vec<Export> {
    let mut exports = Vec::new();
    for section in include_str!("exports.txt").split("\n[").skip(1) {
        let (heading, names) = section.split_once(']').expect("a heading ends with `]`");
        let (version, status) = heading.split_once(' ').expect("a heading has a status");
        let refusal = match status {
            "supported" => None,
            "refused" => Some(NOT_SUPPORTED),
            _ => Some(status.strip_prefix("refused with ").expect("a known status")),
        };
        exports.extend(names.split_whitespace().map(|name| Export { name, version, refusal }));
    }
    exports
}
