# The far end of `--ssh` and `--via`, until there is an evenbeat to run. It is for any POSIX shell, which
# reads it from its standard input. The braces make the shell read all of it first, and the client sends
# no more until every node has said hello.
{
    node=0
    [ -z "${SLURM_STEP_NUM_TASKS-}" ] || node=${SLURM_PROCID:-0}
    binary= draft= scratch= reasons=
    user=$(id -u)
    umask 077
    trap '[ -z "$draft" ] || rm -f "$draft"; [ -z "$scratch" ] || rm -rf "$scratch"' EXIT
    trap 'exit 1' HUP INT TERM PIPE

    tell() { printf '\n%s %s %s\n' evenbeat-launch "$node" "$*"; }
    fail() { tell failed "$*"; exit 1; }

    # Calls a function with each folder in turn, until it succeeds.
    any_folder() {
        for folder in "${XDG_CACHE_HOME:-${HOME:-}/.cache}/evenbeat/bin" \
            "${TMPDIR:-/tmp}/evenbeat-$user" "/var/tmp/evenbeat-$user"; do
            binary=$folder/evenbeat-$(printf %.16s "$hash")
            if "$1"; then return; fi
        done
        return 1
    }

    is_private() { [ -d "$folder" ] && [ ! -h "$folder" ] && [ -O "$folder" ] && chmod 700 "$folder"; }
    is_right() { [ -f "$1" ] && [ -x "$1" ] && [ "$(sha256sum <"$1")" = "$hash  -" ]; }
    has_binary() { is_private && [ -O "$binary" ] && is_right "$binary" && { touch -a "$binary" || :; }; }
    is_installed() { binary=$(PATH=$PATH:${HOME:-}/.local/bin; command -v evenbeat); }

    # Makes a file of the binary's size, where one can be run.
    make_draft() {
        if ! { mkdir -p "$folder" && is_private && draft=$(mktemp "$folder/draft.XXXXXX"); }; then
            reason='cannot be made, or is not yours'
        elif ! { chmod 700 "$draft" && "$draft"; }; then
            reason='is mounted noexec'
        elif ! head -c "$size" /dev/zero >"$draft"; then
            reason='has no room'
        else
            return 0
        fi
        [ -z "$draft" ] || { rm -f "$draft"; rmdir "$folder"; }
        draft= reasons="$reasons; $folder $reason"
        return 1
    } 2>/dev/null

    find_binary() {
        case $hash in
        # A home folder is no part of an image that was measured.
        image) binary=$(command -v evenbeat); return ;;
        any) is_installed; return ;;
        esac
        command -v sha256sum >/dev/null || fail 'it has no sha256sum, with which to check a binary'
        if any_folder has_binary 2>/dev/null || { is_installed && is_right "$binary"; }; then return; fi
        any_folder make_draft ||
            fail "there is no place for evenbeat's binary$reasons; set XDG_CACHE_HOME or TMPDIR there"
        return 1
    }

    receive_binary() {
        head -c "$size" >"$draft" || fail "cannot write to $folder"
        is_right "$draft" || fail "the binary did not arrive whole; the command must pass on every byte"
        # Another client may have put one there meanwhile, and be running it.
        ln "$draft" "$binary" 2>/dev/null || is_right "$binary" || mv -f "$draft" "$binary" ||
            fail "cannot write $binary"
        rm -f "$draft"
        draft=
        # The three that were used last stay. A draft stays only if its shell was killed.
        touch -a "$binary"
        (cd "$folder" && ls -tu evenbeat-* | tail -n +4 | while read -r old; do rm -f "$old"; done)
        find "$folder" -name 'draft.*' -mtime +0 -exec rm -f {} + 2>/dev/null
    }

    # A driver's compiler would leave the client's code, unsealed, in its caches.
    run_server() {
        if scratch=$(mktemp -d 2>/dev/null); then
            export TMPDIR="$scratch" CUDA_CACHE_PATH="${CUDA_CACHE_PATH:-$scratch/cuda}"
        fi
        "$binary" launched --node "$node"
        exit
    }

    [ ! -t 0 ] || fail 'the command makes a terminal, which alters bytes; leave out its -t or --pty'
    tell hello "${SLURM_STEP_NUM_TASKS:-1}" "$(uname -s)" "$(uname -m)"
    while read -r _ whom verb its_hash its_size; do
        case $verb in
        find)
            [ "$whom" = "$node" ] || continue
            hash=$its_hash size=$its_size
            if find_binary; then tell found yes; else tell found no; fi
            ;;
        copy)
            if [ -n "$draft" ] && [ "$its_hash" = "$hash" ]; then
                receive_binary
            else
                head -c "$its_size" >/dev/null
            fi
            tell copied
            ;;
        run) run_server ;;
        esac
    done
    exit 1
}
