#!/bin/bash
# On a machine with an H100 and nvcc: runs one of these on logical GPUs of the first card.
#     on-gpu.sh EVENBEAT cases|frameworks|speed [FLAGS OF RUN...]
# `frameworks` needs JAX and CuPy.
set -euo pipefail
here=$(dirname "$0")
run=("$1" run --backend cuda --store off --arena 2GiB "${@:3}")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# A program is linked with the stand-in, which only a session unpacks.
build() {
    "$1" run --backend sim --store off -- sh -c 'cp "${EVENBEAT_CUDA_LIBRARY%/*}/libnccl.so" "$0"' "$work" 2>/dev/null
    "$here/../cuda/build-hip.sh" "$2" "$work/program" -L"$work" -lnccl
}

case $2 in
cases)
    build "$1" "$here/collectives.hip"
    "${run[@]}" --gpus 3 --devices 0,0,0 -- timeout 100 "$work/program"
    ;;
frameworks)
    "${run[@]}" --gpus 2 --devices 0,0 -- timeout 100 python3 "$here/frameworks.py"
    ;;
speed)
    build "$1" "$here/../../benches/all_reduce.hip"
    "${run[@]}" --gpus 2 --devices 0,0 -- timeout 100 "$work/program"
    ;;
*) exit 2 ;;
esac
