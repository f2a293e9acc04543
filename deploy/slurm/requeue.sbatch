#!/bin/bash
# Usage: sbatch [OPTION...] requeue.sbatch COMMAND...
# Dumps COMMAND when the job is preempted, and carries on from there when it is run again.
# A user's dumps are in the agent's store. Root's jobs use no agent: each has a store under
# GPUSNAP_JOBS, which all the nodes must share without squashing root.
#SBATCH --partition=requeue --nodes=1 --requeue --open-mode=append
set -u
if ((EUID)); then
    tag=job-$SLURM_CLUSTER_NAME-$SLURM_JOB_ID
    # The dry run has the agent fetch a dump that another node made.
    forget() { snapctl run --restore "$tag" --dry-run true; snapctl forget "$tag"; } &>/dev/null
else
    tag=job
    export GPUSNAP_STORE=${GPUSNAP_JOBS:-/var/lib/gpusnap/jobs}/$SLURM_CLUSTER_NAME-$SLURM_JOB_ID
    forget() { rm -rf "$GPUSNAP_STORE"; }
fi

# Job ids come round again, and another job's dump must not be taken for this one's.
((${SLURM_RESTART_COUNT:-0})) || forget

snapctl run --restore "$tag" --keep 1 --on-signal dump-exit --signal TERM "$@" <&0 &
program=$!

# With proctrack/cgroup, only this script is signalled. Slurm kills what is left once that has
# ended, so it waits for the dump to be pushed.
preempt() {
    trap '' TERM
    kill -TERM "$program"
    wait "$program" 2>/dev/null
    while pgrep --euid "$EUID" --full '^snapctl \(on an errand\)' >/dev/null; do sleep 0.1; done
    exit 143
}
trap preempt TERM

wait "$program" || exit
forget || true
