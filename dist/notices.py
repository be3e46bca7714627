"""Prints the licences of the crates that are compiled into evenbeat and its drop-in libraries."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

ROOTS = ["evenbeat", "evenbeat-guest-cuda", "evenbeat-guest-hip", "evenbeat-guest-rocm"]
TARGETS = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"]
NOTICE = re.compile(r"(licen[cs]e|notice|copyright)([-_.].*)?", re.IGNORECASE)
RULE = "=" * 80


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def linked_crates() -> set[tuple[str, ...]]:
    """Each as its name and version."""
    roots = [f"--package={root}" for root in ROOTS]
    targets = [f"--target={target}" for target in TARGETS]
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", *roots, *targets)
    return {tuple(line.split()[:2]) for line in tree.splitlines()}


def notices_in(folder: Path) -> list[str]:
    """A crate that wraps a library in C has that library's one level down."""
    files = sorted([*folder.glob("*"), *folder.glob("*/*")])
    chosen = (file for file in files if file.is_file() and NOTICE.fullmatch(file.name))
    return [file.read_text(errors="replace").strip() for file in chosen if file.suffix != ".rs"]


def main() -> None:
    linked = linked_crates()
    platforms = [f"--filter-platform={target}" for target in TARGETS]
    users = defaultdict(list)
    for crate in json.loads(cargo("metadata", "--format-version=1", *platforms))["packages"]:
        if crate["source"] and (crate["name"], "v" + crate["version"]) in linked:
            terms = f"It is by {', '.join(crate['authors'])}, under {crate['license']}."
            for text in dict.fromkeys(notices_in(Path(crate["manifest_path"]).parent) or [terms]):
                users[text].append(f"{crate['name']} {crate['version']}")
    print("evenbeat holds Rust's standard library, under MIT or Apache-2.0, and these crates.")
    for text, crates in users.items():
        print("", RULE, *crates, RULE, "", text, sep="\n")


if __name__ == "__main__":
    main()
