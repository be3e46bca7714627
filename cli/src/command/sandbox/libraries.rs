//! Where a process's libraries are, with those that a driver may open later.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use evenbeat_codeobj::HostFile;

use super::SYSTEM;

/// The libraries that this process has loaded, their folders, and the folders in which the loader
/// would look for more. A sandbox follows links, so it also has the folders that those lead to.
pub fn paths() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mapped = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    let loaded: BTreeSet<_> = mapped.filter(|file| is_library(file) && !is_system(file)).collect();
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let rocm = env::var_os("ROCM_PATH").map(|root| PathBuf::from(root).join("lib"));
    let folders = loaded.iter().flat_map(|file| searched_by(file));
    let folders = narrow(folders.chain(env::split_paths(&listed)).chain(rocm));
    let linked = narrow(folders.iter().flat_map(|folder| linked_from(folder)));
    loaded.into_iter().chain(linked.union(&folders).cloned()).collect()
}

fn is_library(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
}

fn is_system(path: &Path) -> bool {
    SYSTEM.iter().any(|root| path.starts_with(root))
}

/// A library's own folder, and its run path.
fn searched_by(library: &Path) -> Vec<PathBuf> {
    let origin = library.parent().unwrap_or(library);
    let Ok(file) = HostFile::open(library) else { return vec![origin.into()] };
    let expand = |folder: &[u8]| {
        let origin = origin.to_string_lossy();
        String::from_utf8_lossy(folder)
            .replace("${ORIGIN}", &origin)
            .replace("$ORIGIN", &origin)
            .into()
    };
    file.search_path().into_iter().map(expand).chain([origin.into()]).collect()
}

fn linked_from(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
    let targets = links.map(|link| link.path()).filter(|link| is_library(link));
    targets.filter_map(|link| Some(link.canonicalize().ok()?.parent()?.into())).collect()
}

/// Leaves out the working folder and the home, where keys lie, and what is granted anyway.
fn narrow(folders: impl Iterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
    let home = env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or("/".into());
    let real = folders.filter(|folder| folder.is_absolute()).flat_map(|it| it.canonicalize());
    real.filter(|folder| !home.starts_with(folder) && !is_system(folder)).collect()
}
