#!/bin/bash
# Builds one of the repository's HIP programs with nvcc: build-hip.sh SOURCE OUTPUT [FLAGS...]
set -euo pipefail
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

names() { grep -ohsE '\bhip[A-Z]\w+' "$@" | sort -u; }
comm -23 <(names "$(dirname "$1")"/*.h "$(dirname "$1")"/*.hip) <(names "$here/hip/hip_runtime.h") |
    sed -E 's/hip(.*)/#define hip\1 cuda\1/' >"$work/renamed.h"
mkdir "$work/hip"
touch "$work/hip/hip_ext.h"
nvcc -x cu -std=c++17 -arch=sm_90 -w -I"$here" -I"$work" "$1" -o "$2" -lcuda -Xlinker --export-dynamic "${@:3}"
