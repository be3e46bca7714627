#!/bin/bash
# Compares what tests/hip/printing.hip prints natively and in a session.
#     printing.sh PROGRAM EVENBEAT run [FLAGS...] --
set -uo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# The threads of a flood come in any order. The driver's own buffer holds too little of the large one.
all='"$0" formats; "$0" order | grep -v ^thread; "$0" flood 3000 | sort | md5sum
"$0" assertion 2>"$1"; cat "$1"'
bash -c "$all" "$1" "$work/error" >"$work/native"
printf '%s\n' 'last words' 'status 700' 60001 >>"$work/native"
timeout 60 "${@:2}" bash -c "$all"'; "$0" stray; "$0" flood 60000 | sort -u | wc -l' "$1" "$work/error" >"$work/session"
diff "$work/native" "$work/session" && echo "kernels print the same"
