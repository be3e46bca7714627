#!/bin/bash
# Compares what tests/hip/printing.hip prints natively and in a session.
#     printing.sh PROGRAM EVENBEAT run [FLAGS...] --
set -uo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# The threads of a flood come in any order. The driver's own buffer holds too little of the large one.
all='"$0" formats; "$0" deep; "$0" order | grep -v ^thread; "$0" flood 3000 | sort | md5sum
"$0" beside "$0 counts paused"
for number in 1 2 3; do "$0" rounds $number | uniq -c >"$1.$number" & done; wait; cat "$1".[123]
"$0" assertion 2>"$1"; cat "$1"; "$0" trap; "$0" stray 2000 | md5sum'
bash -c "$all" "$1" "$work/file" >"$work/native"
echo 60001 >>"$work/native"
timeout 60 "${@:2}" bash -c "$all"'; "$0" flood 60000 | sort -u | wc -l' "$1" "$work/file" >"$work/session"
diff "$work/native" "$work/session" && echo "kernels print the same"
