#!/bin/bash
# Trains on GPU nodes, and requeues itself until the run is finished. Copy it and set the sizes.
#
#   sbatch gpu.sbatch RUN CONFIG --data DATASET [other options of hpcdl train]
#
#SBATCH --job-name=hpcdl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4 # workers, one for each GPU
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --hint=nomultithread
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load your MPI and CUDA modules and your Python environment here.
mpi=${HPCDL_SRUN_MPI:-pmi2} # pmix for Open MPI; `hpcdl doctor` says which

set -euo pipefail
run=$1
shift
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
workers=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
export SLURM_EXPORT_ENV=ALL # pass this environment on to the ranks, even after --export=NONE
unset SLURM_NTASKS_PER_NODE # the first node has one more task, for the server
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK # the server takes no GPU

# One task more than there are workers, for the server: it mostly sleeps, and takes no GPU.
exec hpcdl supervise --requeue --restarts=3 "$run" \
    srun --mpi="$mpi" --kill-on-bad-exit --overcommit --whole --distribution=cyclic --cpu-bind=none \
    --ntasks="$((workers + 1))" hpcdl train "$@" --out "$run" --resume --set train.device=cuda
