//! What `run` can tell of a program from its command line.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, absolute};

/// The endings by which an argument is known for a script, and not for an input.
const SCRIPTS: [&str; 4] = ["py", "sh", "jl", "R"];

/// The file that a command's first word names.
pub fn find(program: &OsStr) -> Option<PathBuf> {
    match program.as_encoded_bytes().contains(&b'/') {
        true => Some(program.into()),
        false => std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file()),
    }
}

/// What tells a program from others, whatever its input: its executable, and the first script or
/// Python module among its arguments.
pub fn name(command: &[OsString]) -> Vec<u8> {
    let whole = |path: &Path| absolute(path).unwrap_or_default().into_os_string();
    let script = command.windows(2).find_map(|pair| {
        let path = Path::new(&pair[1]);
        let is_script = path.extension().is_some_and(|it| SCRIPTS.map(OsStr::new).contains(&it));
        match is_script {
            true => path.is_file().then(|| whole(path)),
            false => (pair[0] == "-m" && is_python(&command[0])).then(|| pair[1].clone()),
        }
    });
    let executable = find(&command[0]).map(|path| whole(&path));
    let parts = [executable, script].map(|part| part.unwrap_or_default().into_encoded_bytes());
    parts.join(&0)
}

fn is_python(program: &OsStr) -> bool {
    Path::new(program).file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"python"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_follows_its_script_and_not_its_input() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b, input] = ["a.py", "b.py", "input.txt"].map(|name| folder.path().join(name));
        [&a, &b, &input].iter().for_each(|path| std::fs::write(path, "").unwrap());
        let [a, b, input] = [&a, &b, &input].map(|path| path.to_str().unwrap());
        let of = |words: &[&str]| name(&Vec::from_iter(words.iter().map(OsString::from)));
        assert_eq!(of(&["./python3", "-u", a, input]), of(&["./python3", a, b, "-m", "x"]));
        assert_ne!(of(&["./python3", a]), of(&["./python3", b]));
        assert_ne!(of(&["./python3", "-m", "x"]), of(&["./python3", "-m", "y"]));
        assert_eq!(of(&["./solver", "-m", "x", input]), of(&["./solver", "-m", "y"]));
    }
}
