#!/bin/bash
# One run on several nodes, with a task for each GPU:  sbatch nodes.sbatch CONFIG [KEY=VALUE ...] --out DIR
# DIR must be on a file system that all nodes share.
#SBATCH --job-name=lattice-flows
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning signal reaches only what srun starts, and some versions of srun do not inherit the number of CPUs.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    lattice-flows run --device gpu --distributed "$@"
status=$?
if [[ $status == 75 ]]; then  # saved, but not finished
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
