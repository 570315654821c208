# shellcheck shell=bash
# Paths, messages and locks for the scripts in contrib.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/laneway
BUILDS=${LANEWAY_BUILD_DIR:-$ROOT/build}
JOBS=${LANEWAY_JOBS:-$(nproc)}
# shellcheck disable=SC2034 # the scripts that source this file use them
readonly ROOT CACHE BUILDS JOBS

# Debian keeps ip and ldconfig here, outside an ordinary user's path.
PATH=$PATH:/usr/sbin:/sbin

say() {
    echo "$*" >&2
}

die() {
    say "error: $*"
    exit 1
}

# with_lock FILE COMMAND...: runs the command in a subshell while no other script holds FILE.
with_lock() {
    mkdir -p "$(dirname "$1")"
    (
        flock --nonblock 9 || { say "Waiting for $1" && flock 9; }
        "${@:2}" 9>&-
    ) 9>"$1"
}

# quietly LOG COMMAND...: sends the output to LOG, and shows its end if the command fails.
quietly() {
    mkdir -p "$(dirname "$1")"
    "${@:2}" >"$1" 2>&1 </dev/null && return
    tail -n 40 "$1" >&2
    say "Failed: ${*:2} (the whole output is in $1)"
    return 1
}

# isolated SECONDS COMMAND...: runs a program with a time limit and loopback as its whole network.
isolated() {
    "$ROOT/contrib/lib/isolate" "$@"
}
