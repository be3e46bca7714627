#!/bin/bash
# Installs packages from conda-forge into a folder, unless they are there.
set -euo pipefail

if (($# < 2)); then
    echo "usage: install-conda.sh FOLDER PACKAGE..." >&2
    exit 2
fi
folder=$1
packages=("${@:2}")

# Tests call this side by side.
mkdir -p "$(dirname "$folder")"
exec 9>"$folder.lock"
flock 9
[[ $(cat "$folder/installed" 2>/dev/null) != "${packages[*]}" ]] || exit 0

if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        "${packages[@]}"
else
    python3 -m pip install --quiet --upgrade --target "$folder.installer" py-rattler==0.30.0
    PYTHONPATH=$folder.installer python3 "$(dirname "$0")/install_conda.py" "$folder" "${packages[@]}"
fi
echo "${packages[*]}" >"$folder/installed"
