#!/bin/bash
# Trains a PyTorch script with each node's GPUs as one group, on as many nodes as Slurm offers.
# It requeues itself until the run is finished. Copy it and set the sizes.
#
#   sbatch groups.sbatch SCRIPT.py [its arguments]
#
#SBATCH --job-name=hpcdl
#SBATCH --nodes=2-16
#SBATCH --ntasks-per-node=8 # the ranks of a group, one for each GPU
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --hint=nomultithread
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300 # the last checkpoint of a large model takes a while
#SBATCH --requeue
#SBATCH --open-mode=append

# Load your MPI and CUDA modules and your Python environment here.
mpi=${HPCDL_SRUN_MPI:-pmi2} # pmix for Open MPI; `hpcdl doctor` says which

set -euo pipefail
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
size=$SLURM_NTASKS_PER_NODE
export SLURM_EXPORT_ENV=ALL # pass this environment on to the ranks, even after --export=NONE
unset SLURM_NTASKS_PER_NODE # the first node has one more task, for the server
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK # the server takes no GPU

exec hpcdl supervise --requeue --restarts=3 - \
    srun --mpi="$mpi" --kill-on-bad-exit --overcommit --whole --distribution=cyclic --cpu-bind=none \
    --ntasks="$((SLURM_JOB_NUM_NODES * size + 1))" hpcdl run --group-size="$size" "$@"
