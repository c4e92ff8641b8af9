#!/bin/bash
# A scan, shared among a job array with one GPU each:  sbatch scan-array.sbatch CONFIG [KEY=VALUE ...] --out DIR
# The array must count from 0 without gaps.
#SBATCH --job-name=lattice-flows-scan
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --gpus-per-task=1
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
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    lattice-flows scan --device gpu --task "$SLURM_ARRAY_TASK_ID" --tasks "$SLURM_ARRAY_TASK_COUNT" "$@"
status=$?
if [[ $status == 75 ]]; then  # saved, but not finished
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
