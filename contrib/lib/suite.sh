# shellcheck shell=bash
# The start of every suite: options, running cases, and the closing count. See CONTRIBUTING.md.
set -euo pipefail

# shellcheck source=contrib/lib/build.sh
source "$(dirname "${BASH_SOURCE[0]}")/build.sh"

SUITE=${0##*/}
LOGS=$BUILDS/logs/$SUITE
SHORT=false
ARGUMENTS=()
readonly SKIP_STATUS=77

# shellcheck disable=SC2034 # the suites read SHORT
for argument; do
    if [[ $argument == --short ]]; then SHORT=true; else ARGUMENTS+=("$argument"); fi
done

# The caller's settings must not choose the library or change what the cases test.
unset LD_PRELOAD "${!UCX_@}"

rm -rf "$LOGS" && mkdir -p "$LOGS"
SCRATCH=$(mktemp -d)
# A file and not variables, so that cases may run in subshells and in the background.
RESULTS=$LOGS/results
: >"$RESULTS"

pass_case() {
    echo "PASS $1" | tee -a "$RESULTS"
}

# fail_case NAME REASON
fail_case() {
    echo "FAIL $1: $2" | tee -a "$RESULTS"
}

# skip_case NAME REASON
skip_case() {
    echo "SKIP $1: $2" | tee -a "$RESULTS"
}

# skip_suite REASON
skip_suite() {
    skip_case "$SUITE" "$1"
    exit 0
}

# log_of NAME: prints the path of a case's log.
log_of() {
    echo "$LOGS/${1//[^A-Za-z0-9_.,=-]/_}.log"
}

# code_block FILE LANGUAGE [NUMBER]: prints a code block of a Markdown file in the checkout.
code_block() {
    awk -v start="\`\`\`$2" -v number="${3:-1}" \
        '/^```$/ { inside = 0 } inside { print } $0 == start && ++seen == number { inside = 1 }' \
        "$ROOT/$1"
}

describe_status() {
    if (($1 == 124)); then echo "ran out of time"; else echo "status $1"; fi
}

# run_function NAME COMMAND...: one case, from a shell function that runs under `set -e`.
# Status 77 skips it, with the last line of the output as the reason.
run_function() {
    local name=$1 start=$SECONDS log status
    log=$(log_of "$name")
    set +e
    (
        set -e
        "${@:2}"
    ) >"$log" 2>&1 </dev/null
    status=$?
    set -e
    case $status in
    0) pass_case "$name ($((SECONDS - start)) s)" ;;
    "$SKIP_STATUS") skip_case "$name" "$(tail -n 1 "$log")" ;;
    *)
        tail -n 60 "$log" | sed 's/^/    /'
        fail_case "$name" "$(describe_status $status); see $log"
        ;;
    esac
}

# run_case NAME SECONDS PROGRAM...: one case, from a program that runs isolated.
run_case() {
    run_function "$1" isolated "${@:2}"
}

# run_gtest NAME SECONDS PROGRAM...: a case for each test of a GoogleTest program. The harness of
# `make check` in $BUILD runs it, isolated, in GTEST_SHARDS parts at once: by default one a core.
run_gtest() {
    local shards=${GTEST_SHARDS:-$JOBS} log stem
    log=$(log_of "$1") stem=${log%.log}
    # Without --output-sync the shards would write into each other's lines, and results be lost.
    LANEWAY_TEST_COMMAND=$(printf '%q ' "${@:2}") make -s -C "$BUILD/test" -j"$shards" check-TESTS \
        --output-sync TESTS="$(seq -s ' ' -f "$stem.%g-of-$shards.shard" "$shards")" \
        TEST_SUITE_LOG="$log" >"$stem.out" 2>&1 </dev/null || true
    # ERROR is a crash or the time limit, and the end of the shard's log shows in which test.
    sed -En 's/^ERROR: (.*)\.shard .*/\1.log/p' "$stem.out" | sort -u | xargs -r tail -n 40 |
        sed 's/^/    /'
    sed -En 's/^# .*\.shard: /    /p' "$stem.out"
    sed -En -e 's/^(PASS|SKIP): \S+ [0-9]+ /\1 /' -e 's/ # SKIP /: /' \
        -e 's/missing test plan/the program ended early, and later tests did not run/' \
        -e 's/^(FAIL|ERROR): (\S+)\.shard ([0-9]+|-) (.*)/FAIL \4: see \2.log/' \
        -e '/^(PASS|FAIL|SKIP) /p' "$stem.out" >"$stem.results"
    tee -a "$RESULTS" <"$stem.results" | sed '/^PASS/d'
    echo "$1: $(grep -c ^PASS "$stem.results") of $(wc -l <"$stem.results") tests passed"
    if [[ ! -s $stem.results ]] || ! grep -q '^# TOTAL' "$stem.out"; then
        fail_case "$1" "no test ran, or make did not finish; see $stem.out"
    fi
}

finish_suite() {
    local status=$? failed
    rm -rf "$SCRATCH"
    if ((status != 0)); then fail_case "$SUITE" "the suite stopped with status $status"; fi
    if [[ ! -s $RESULTS ]]; then fail_case "$SUITE" "no case ran"; fi
    failed=$(grep -c ^FAIL "$RESULTS") || true
    echo "$(grep -c ^PASS "$RESULTS") passed, $failed failed, $(grep -c ^SKIP "$RESULTS") skipped"
    exit $((failed != 0))
}
trap finish_suite EXIT
