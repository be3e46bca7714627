#!/bin/bash
# On a machine with an NVIDIA GPU, PyTorch and CuPy: runs the checks natively and in two sessions,
# all at once in each, and compares.
#     on-gpu.sh EVENBEAT [FLAGS OF RUN...]
set -uo pipefail
checks=$(dirname "$0")/checks.py
run=("$1" run --backend cuda "${@:2}")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

all='for names in resnet50 gpt2 "products attention graph" "mixed_precision libraries" \
        "triton_kernels cupy_reduction" compiled; do
    timeout 100 python3 "$0" run "$1" $names &
done
timeout 100 python3 -m torch.distributed.run --nproc-per-node 1 --master-addr 127.0.0.1 "$0" run "$1" one_rank &
wait
timeout 100 python3 "$0" run "$1" out_of_memory'
export NCCL_SOCKET_IFNAME=lo PYTHONWARNINGS=ignore

echo "== native"
bash -c "$all" "$checks" "$work/native"
echo "== with reserved units, against the whole GPU"
"${run[@]}" -- bash -c "$all" "$checks" "$work/reserved"
python3 "$checks" compare --close "$work/reserved" "$work/native" || failed=1
echo "== with the same units, bit for bit"
"${run[@]}" --reserved-units 0 -- bash -c "$all" "$checks" "$work/same"
python3 "$checks" compare "$work/same" "$work/native" && [[ -z ${failed-} ]]
