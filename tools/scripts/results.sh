# shellcheck shell=bash
# Sourced by the scripts that run checks: counts what passed, failed and was skipped.

set -o pipefail

passed=0 failed=0 skipped=0
failures=()

# note_failure NAME DETAILS: for the end of the output, which may be all that a CI service shows.
note_failure() {
    failures+=("$1${2:+$'\n    '${2//$'\n'/$'\n    '}}")
}

# check NAME COMMAND...: counts the command as one test.
check() {
    local name=$1 output status=0
    shift
    heading "$name (at $SECONDS s)"
    output=$(mktemp)
    if "$@" 2>&1 | tee "$output"; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1)) status=1
        note_failure "$name" "$(tail -n 12 "$output")"
    fi
    rm -f "$output"
    return "$status"
}

# check_suite NAME REPORT COMMAND...: counts the tests in the report that the command writes. A
# command that fails with no failed test to show for it counts as one.
check_suite() {
    local name=$1 report=$2 status=0 good bad unrun names=
    shift 2
    heading "$name (at $SECONDS s)"
    rm -f "$report"
    "$@" || status=$?
    { read -r good bad unrun && names=$(sed -n 1,12p); } < <(python3 tools/scripts/count_tests.py "$report") ||
        good=0 bad=1 unrun=0
    ((status == 0 || bad > 0)) || bad=1
    passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + unrun))
    ((bad == 0)) || note_failure "$name" "$names"
}

# Prints the totals. Succeeds if something passed and nothing failed.
sum_up() {
    heading "Done in $SECONDS s"
    ((failed == 0)) || printf 'FAILED: %s\n' "${failures[@]}"
    echo "$passed passed, $failed failed, $skipped skipped"
    ((passed > 0 && failed == 0))
}

# A choice of tests may leave one of the runs with none, which pytest reports as status 5.
pytest_on_gpu() {
    GPUSNAP_TEST_DRIVER=real "$@" || (($? == 5))
}

# check_on_gpu PYTHON [PYTEST_ARGUMENT...]: tests the tree in $GPUSNAP_BUILD on the real driver.
check_on_gpu() {
    local report=$GPUSNAP_BUILD/gpu-tests.xml
    local pytest=(pytest_on_gpu "$1" -m pytest -q -o testpaths=tests/gpu)
    shift
    # Unlike the default, loadgroup deals the first tests, which are the long ones, one to a worker.
    check_suite "Tests that share the GPU" "$report" \
        "${pytest[@]}" -n "$(nproc)" --dist loadgroup -m "not exclusive and not driver_agnostic" \
        --junitxml="$report" "$@"
    check_suite "Tests that need the whole GPU" "$report" \
        "${pytest[@]}" -m exclusive --junitxml="$report" "$@" -n 0
}
