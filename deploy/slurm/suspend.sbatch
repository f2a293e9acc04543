#!/bin/bash
# Usage: sbatch [OPTION...] suspend.sbatch COMMAND...
# Frees COMMAND's GPU while Slurm has the job suspended. It takes no privilege.
#SBATCH --partition=suspend --nodes=1
set -u
GPUSNAP_STORE=$(mktemp -d /dev/shm/gpusnap-XXXXXX) || exit
export GPUSNAP_STORE
trap 'rm -rf "$GPUSNAP_STORE"' EXIT

# Slurm sends every process SIGTSTP, and stops it two seconds later. The program must run till then.
trap '' TSTP
snapctl run "$@" &
program=$!

# Exit 4 means that the GPU has no room yet.
resume() {
    until snapctl resume "$program" >&2 || (($? != 4)); do sleep 1; done
}
trap '(trap "" TSTP && exec snapctl suspend "$program" >&2)' TSTP
trap resume CONT

while kill -0 "$program" 2>/dev/null; do wait "$program"; done # a trap cuts a wait short
wait "$program"
