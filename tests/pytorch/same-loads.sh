#!/bin/bash
# On a machine with an NVIDIA GPU and PyTorch: checks that the driver is given the same modules, in
# the same order, for two inputs that use different kernels.
#     same-loads.sh EVENBEAT [FLAGS OF RUN...]
set -uo pipefail
here=$(dirname "$0")
run=("$1" run --backend cuda --arena 4GiB "${@:2}")
work=${WORK:-$(mktemp -d)}
[[ -v WORK ]] || trap 'rm -r "$work"' EXIT
cc -shared -fPIC -w "$here/watch_loads.c" -o "$work/watch.so" || exit

# Runs both inputs at once, each with a copy of a store, and compares their loads.
are_same() {
    local name=$1 store=$2 flags=$3 input runs=()
    for input in a b; do
        cp -r "$work/$store" "$work/$name-$input"
        # shellcheck disable=SC2086
        LD_AUDIT=$work/watch.so WATCH_LOADS=$work/$name-$input.log "${run[@]}" $flags \
            --store "$work/$name-$input" -- python3 "$here/two_inputs.py" $input "${@:4}" &
        runs+=($!)
    done
    wait "${runs[0]}" && wait "${runs[1]}" || exit
    echo "$name: $(grep -c ' load' "$work/$name-a.log") and $(grep -c ' load' "$work/$name-b.log") loads"
    cmp -s <(cut -d' ' -f3- "$work/$name-a.log") <(cut -d' ' -f3- "$work/$name-b.log")
}

mkdir "$work/empty"
are_same lazy empty "--mode wire" && { echo "the inputs do not differ without padding"; exit 1; }
are_same first empty "" || { echo "the loads of a first run DIFFER"; exit 1; }
# Kernels that are made as it runs load late, until the store has seen them.
for input in a b; do
    "${run[@]}" --store "$work/first-a" -- python3 "$here/two_inputs.py" $input compiled || exit
done
are_same remembered first-a "" compiled || { echo "the loads of a later run DIFFER"; exit 1; }
echo "the loads are the same"
