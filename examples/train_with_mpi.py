"""Trains on all ranks of a job: mpirun -n 3 python train_with_mpi.py DATASET RUN"""

import sys

import hpcdl

dataset, run = sys.argv[1:]
# With `resume`, the same command continues after a crash or a time limit.
summary = hpcdl.train("mlp", dataset, run, overrides={"validation.fraction": 0.1}, resume=True)
if summary:  # only rank 0 gets one
    print(summary["workers"], "workers reached an accuracy of", summary["valid"]["accuracy"])
