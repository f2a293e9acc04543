# shellcheck shell=bash
# Sourced by the scripts that run an example server: makes $scratch, with a store in it, and ends
# the server and removes the folder on exit.

scratch=$(mktemp -d -t gpusnap-XXXXXX)
export GPUSNAP_STORE=$scratch/store
server=

end_server() {
    if [[ $server ]]; then
        { kill -KILL "$server" && wait "$server"; } 2>/dev/null || true
    fi
    server=
}

clean_up() {
    end_server
    rm -rf "$scratch"
}
trap clean_up EXIT

# await PATTERN: prints the server's first line of output that matches, once there is one.
await() {
    local deadline=$((SECONDS + 180))
    until grep -m 1 -E "$1" "$scratch/output"; do
        if ! kill -0 "$server" 2>/dev/null || ((SECONDS > deadline)); then
            cat "$scratch/output" >&2
            die "the server did not print '$1'"
        fi
        sleep 0.02
    done
}

# start_server COMMAND...: sets $server to its pid and $url to its address.
start_server() {
    : >"$scratch/output"
    # CRIU cannot dump from a session that began outside the PID namespace, as a job runner's may.
    setsid "$@" --port 0 >>"$scratch/output" 2>&1 &
    server=$!
    url=$(await '^listening on ')
    url=${url#listening on }
}

# restore_server SNAPCTL: sets $server to the copy's pid.
restore_server() {
    "$1" restore latest | tee "$scratch/report"
    server=$(grep -oP 'as process \K\d+' "$scratch/report")
}

# Prints the digest in the server's answer to a fixed prompt.
ask() {
    curl -fsS --noproxy '*' --max-time 120 "$url/generate?prompt=hello&tokens=8" |
        grep -oP '"digest": "\K\w+'
}
