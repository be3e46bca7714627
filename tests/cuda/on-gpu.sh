#!/bin/bash
# On a machine with an H100 and nvcc: runs each case natively and in a session, and compares.
#     on-gpu.sh EVENBEAT [FLAGS OF RUN...]
set -uo pipefail
root=$(dirname "$0")/../..
run=("$1" run --backend cuda --store off "${@:2}" --)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

for name in host kernels objects; do
    nvcc -arch=sm_90 -w "$root/tests/cuda/$name.cu" -o "$work/$name" -lcuda &
done
"$root/tests/cuda/build-hip.sh" "$root/tests/hip/calls.hip" "$work/calls" &
"$root/tests/cuda/build-hip.sh" "$root/examples/graph/graph.hip" "$work/graph" &
"$root/tests/cuda/build-hip.sh" "$root/tests/hip/printing.hip" "$work/printing" &
"$root/tests/cuda/build-hip.sh" "$root/tests/hip/steady.hip" "$work/steady" &
"$root/tests/cuda/build-hip.sh" "$root/tests/processes/processes.hip" "$work/plain" &
"$root/tests/cuda/build-hip.sh" "$root/tests/processes/processes.hip" "$work/with-variable" -DWITH_VARIABLE &
wait

# A fault takes the memory of every process, so that case comes last. Those that fill the GPU run alone.
{
    "$work/host" | sed 's/^/host /'
    "$work/kernels" | grep -v fault | sed 's/^/kernels /'
    "$work/objects" | grep -v heap | sed 's/^/objects /'
    "$work/calls" --list | grep -v fills_the_gpu | sed 's/^/calls /'
    echo graph --grid 100000
} >"$work/cases"
cat >"$work/each" <<'END'
one() {
    # Natively, this case hangs if loading is eager.
    [[ $2 != a_context_does_not_wait* ]] || local -x CUDA_MODULE_LOADING=LAZY
    timeout 20 "$0.d/$1" "${@:2}" >"$into/$1-$2" 2>"$into/$1-$2.err"
    echo "status $?" >>"$into/$1-$2"
}
into=$1
mkdir "$into"
one objects larger_stack_and_heap
while read -r line; do
    one $line &
    (($(jobs -r | wc -l) < 6)) || wait -n
done <"$0.d/cases"
wait
for name in $("$0.d/calls" --list | grep fills_the_gpu); do one calls "$name"; done
# After a preemption the driver may give another code, so this only has to end.
timeout 40 "$0.d/kernels" a_fault_is_never_lost &>/dev/null
echo "status $(($? > 1))" >"$into/fault-after-preemption"
one kernels a_fault_is_never_lost
one calls a_pointer_reaches_a_kernel_through_memory # again, with new workers
END
ln -s . "$work/each.d"
# Natively, loading a kernel would wait for a host function that waits for the launch.
CUDA_MODULE_LOADING=EAGER bash "$work/each" "$work/native"
"${run[@]}" bash "$work/each" "$work/session"

failed=0
for file in "$work"/native/*; do
    [[ $file == *.err ]] && continue
    name=${file##*/}
    if ! cmp -s "$file" "$work/session/$name" || ! grep -qx 'status 0' "$file"; then
        echo "== $name"
        grep -v 'status 0' "$file" | grep -E 'WRONG|status'
        diff "$file" "$work/session/$name" | head -n 12
        cat "$work/session/$name.err"
        failed=$((failed + 1))
    fi
done
echo "$(($(wc -l <"$work/cases") + 8)) cases, $failed failed"

"$root/tests/cuda/printing.sh" "$work/printing" "${run[@]}" || failed=1
# This has no native counterpart, since NVIDIA's driver may allocate.
timeout 60 "${run[@]}" "$work/steady" || { echo "== steady"; failed=1; }
# Nor have these. NVIDIA's runtime does not work in a forked child.
"$root/tests/processes/check.sh" "$work" '^[^@]' "${run[@]:0:${#run[@]}-1}" || failed=1
((failed == 0))
