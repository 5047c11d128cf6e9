#!/bin/sh
# Runs `mmprompt` on every GPU of a Slurm allocation, and queues itself again at the time limit.
# Submit it from an environment that has mmprompt, with paths that every node sees:
#
#   sbatch deploy/slurm.sbatch train --config=mmimdb --workdir=/shared/runs/mmimdb \
#     --config.data.path=/shared/mmimdb --config.data.cache_dir=/shared/prepared
#
# JAX gives each task the GPU with its local rank, so keep tasks and GPUs per node equal.
#SBATCH --job-name=mmprompt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# From Slurm 22.05 to 23.11, srun does not inherit this option.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" mmprompt "$@"
status=$?

# 143 is a stop on SIGTERM. The count ends a job that makes no progress within its time limit.
if [ "$status" -eq 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ]; then
    if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
