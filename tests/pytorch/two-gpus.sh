#!/bin/bash
# On a machine with an NVIDIA GPU and PyTorch: runs train.py with two ranks, on two logical GPUs of the
# first card. They are one server's, or those of two on loopback.
#     two-gpus.sh EVENBEAT one-server|two-servers [FLAGS OF RUN...]
set -euo pipefail
evenbeat=$1
work=$(mktemp -d)
servers=()
trap '((${#servers[@]} == 0)) || kill "${servers[@]}"; rm -r "$work"' EXIT
gpu=(--backend cuda --store off --arena 4GiB)

if [[ $2 == one-server ]]; then
    flags=("${gpu[@]}" --gpus 2 --devices 0,0)
else
    client=$("$evenbeat" keygen --out "$work/client")
    flags=(--key "$work/client" --rate 1G)
    for name in first second; do
        public=$("$evenbeat" keygen --out "$work/$name")
        "$evenbeat" serve "${gpu[@]}" --listen 127.0.0.1:0 --key "$work/$name" --allow "$client" \
            >"$work/$name.log" 2>&1 &
        servers+=($!)
        until address=$(grep -om1 '127\.0\.0\.1:[0-9]*' "$work/$name.log"); do
            kill -0 $! || { cat "$work/$name.log"; exit 1; }
            sleep 0.1
        done
        flags+=(--server "$address" --server-key "$public")
    done
fi

PYTHONWARNINGS=ignore OMP_NUM_THREADS=1 "$evenbeat" run "${flags[@]}" "${@:3}" -- timeout 300 \
    python3 -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d \
    --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "$(dirname "$0")/train.py"
