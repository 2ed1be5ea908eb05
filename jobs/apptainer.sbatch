#!/bin/bash
# Trains in an image built from hpcdl.def, and requeues itself until the run is finished. The host
# needs no Python. Copy it and set the sizes.
#
#   sbatch apptainer.sbatch IMAGE RUN CONFIG --data DATASET [other options of hpcdl train]
#
#SBATCH --job-name=hpcdl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16 # workers
#SBATCH --cpus-per-task=1
#SBATCH --hint=nomultithread
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Load Apptainer here. It shows your home and working folder; name others in APPTAINER_BIND.
deadline=${DEADLINE_SECONDS:-14100} # some minutes under --time

set -uo pipefail
image=$1
run=$2
shift 2
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK SLURM_EXPORT_ENV=ALL
# Rootless Apptainer gives each rank its own user namespace, so none can read another's memory.
export MPIR_CVAR_CH4_CMA_ENABLE=0 UCX_POSIX_USE_PROC_LINK=n
workers=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
unset SLURM_NTASKS_PER_NODE # the first node has one more task, for the server

# srun cannot be called from inside the image, so Slurm's requeue stands in for `hpcdl supervise`.
srun --mpi="${HPCDL_SRUN_MPI:-pmi2}" --kill-on-bad-exit --overcommit --whole --distribution=cyclic \
    --cpu-bind=none --ntasks="$((workers + 1))" apptainer exec "$image" \
    hpcdl train "$@" --out "$run" --resume --set "checkpoint.deadline_seconds=$deadline"
status=$?

# Status 75 means a stop at a checkpoint, and a status over 128 that a rank was killed.
if (((status == 75 || status > 128) && ${SLURM_RESTART_COUNT:-0} < ${MOST_JOBS:-50})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
