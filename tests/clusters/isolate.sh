# Sourced by the tests of clusters. It starts the script again in namespaces of its own, where only loopback
# exists and every process ends with it, and gives it a folder, $work.

if [[ -z ${EVENBEAT_TEST_FOLDER-} ]]; then
    EVENBEAT_TEST_FOLDER=$(mktemp -d)
    export EVENBEAT_TEST_FOLDER
    trap 'rm -rf "$EVENBEAT_TEST_FOLDER"' EXIT
    timeout --signal=KILL 900 unshare --net --uts --pid --mount-proc --fork --kill-child "$0" "$@"
    exit
fi
work=$EVENBEAT_TEST_FOLDER
hostname localhost
ip link set lo up
# With no other address, a look-up finds no IPv4 at all.
ip address add 127.0.0.2/8 dev lo

fail() {
    echo "FAILED: $*" >&2
    tail -n 20 "$work"/*.log >&2
    exit 1
}

# Repeats a command until it succeeds.
await() {
    for _ in {1..600}; do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.2
    done
    fail "this never succeeded: $*"
}
