#!/bin/bash
# Usage, as root: sbatch [OPTION...] requeue.sbatch COMMAND...
# Dumps COMMAND when the job is preempted, and carries on from there when it is run again.
#SBATCH --partition=requeue --nodes=1 --requeue --open-mode=append
set -eu
export GPUSNAP_STORE=${GPUSNAP_JOBS:-/var/lib/gpusnap/jobs}/$SLURM_CLUSTER_NAME-$SLURM_JOB_ID

# Job ids come round again, and another job's dump must not be taken for this one's.
((${SLURM_RESTART_COUNT:-0})) || rm -rf "$GPUSNAP_STORE"

# The trap waits for COMMAND, as it must: Slurm kills what is left once this script has ended.
trap 'exit 143' TERM
snapctl run --restore job --on-signal dump-exit --signal TERM "$@"
rm -rf "$GPUSNAP_STORE"
