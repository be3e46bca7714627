"""Fails unless a binary, and each library inside it, can load on an old system.

check_elf.py GLIBC_VERSION FILE

A wheel's own audit sees only the outer file, since the drop-in libraries are data to it.
"""

import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

Version = tuple[int, ...]

# The libraries that any system with glibc has, and the newest symbols of manylinux_2_28's libgcc.
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux-[\w-]+)\.so\.\d")
LIBGCC = (7, 0, 0)
LARGEST_PAGE = {"EM_X86_64": 4 << 10, "EM_AARCH64": 64 << 10}
# The part of a header that is the same in all shared objects for one machine, but for the OS ABI.
IDENTITY, TYPE_AND_MACHINE = slice(0, 7), slice(16, 24)


def elf_files(data: bytes) -> Iterator[tuple[int, ELFFile]]:
    """The file itself, and those for the same machine that it holds, with their offsets."""
    header = re.escape(data[IDENTITY]) + b".{9}" + re.escape(data[TYPE_AND_MACHINE])
    for match in re.finditer(header, data, re.DOTALL):
        yield match.start(), ELFFile(io.BytesIO(data[match.start() :]))


def parse(version: str) -> Version:
    return tuple(int(number) for number in version.split("."))


def problems(elf: ELFFile, glibc: Version) -> Iterator[str]:
    newest = {"GLIBC": glibc, "GCC": LIBGCC}
    for section in elf.iter_sections():
        if isinstance(section, GNUVerNeedSection):
            for name in (need.name for _, needs in section.iter_versions() for need in needs):
                match = re.fullmatch(r"(GLIBC|GCC)_([\d.]+)", name)
                if not match or parse(match[2]) > newest[match[1]]:
                    yield f"needs symbols of version {name}"
        elif isinstance(section, DynamicSection):
            for tag in section.iter_tags():
                kind = tag.entry.d_tag
                if kind == "DT_NEEDED" and not SYSTEM_LIBRARY.fullmatch(tag.needed):
                    yield f"needs {tag.needed}"
                if kind in ("DT_RPATH", "DT_RUNPATH"):
                    yield "looks for libraries in a folder of the builder's"
    page = LARGEST_PAGE[elf["e_machine"]]
    if any(segment["p_align"] < page for segment in elf.iter_segments("PT_LOAD")):
        yield f"cannot be mapped in pages of {page} bytes"


def main(glibc: str, path: str) -> None:
    files = list(elf_files(Path(path).read_bytes()))
    found = [
        f"the file at offset {offset:#x} of {path} {problem}"
        for offset, elf in files
        for problem in problems(elf, parse(glibc))
    ]
    if len(files) < 2:
        found.append(f"found no library inside {path}")
    if found:
        sys.exit("\n".join(found))
    print(f"the binary and the {len(files) - 1} libraries inside it need at most glibc {glibc}")


if __name__ == "__main__":
    main(*sys.argv[1:])
