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

# Load your site's modules here, or activate an environment with Python 3.14 or later.
if ! command -v lattice-flows >/dev/null; then
    echo "lattice-flows is not on the PATH; install it with: uv tool install --python 3.14 SOURCE" >&2
    exit 2
fi

# The warning signal reaches only what srun starts, and some versions of srun do not inherit the number of CPUs.
# The ranks end together by themselves; if srun killed the last ones, it would report that in place of status 75.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    lattice-flows run --device gpu --distributed "$@"
status=$?
if [[ $status == 75 ]]; then  # saved, but not finished
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
