#!/bin/bash
# Runs the scenes of scenes.txt whose lines match a pattern, each in a session of its own. The folder
# holds processes.hip, built as `plain` and with -DWITH_VARIABLE as `with-variable`.
#     check.sh FOLDER PATTERN EVENBEAT run [FLAGS...]
set -uo pipefail
folder=$1
SAID=$(mktemp)
export SAID
trap 'rm "$SAID"' EXIT

count=0 failed=0
while read -r scene wanted words; do
    program=$folder/plain
    [[ $scene == +* ]] && program=$folder/with-variable
    timeout -k 5 120 "${@:3}" -- "$program" "${scene#[+@]}" 2>"$SAID" </dev/null
    status=$?
    count=$((count + 1))
    if ((status != wanted)) || grep -q WRONG "$SAID" ||
        [[ $words != - && $(grep -cF -- "$words" "$SAID") != 1 ]] ||
        { ((wanted == 0)) && grep -q 'error:' "$SAID"; }; then
        echo "== $scene: status $status"
        cat "$SAID"
        failed=$((failed + 1))
    fi
done < <(grep -v '^#' "$(dirname "$0")/scenes.txt" | grep -E -- "$2")
echo "$count scenes, $failed failed"
((count > 0 && failed == 0))
