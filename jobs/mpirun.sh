#!/bin/bash
# Trains on the hosts of a host file, with no scheduler. They must all see the same folders.
# If ranks are killed it restarts from the checkpoint. Run it again to resume after a stop.
#
#   mpirun.sh HOSTFILE WORKERS RUN CONFIG --data DATASET [other options of hpcdl train]
set -euo pipefail

hostfile=$1
workers=$2
run=$3
shift 3

# One rank more than there are workers: rank 0 is the server, which mostly sleeps.
# Open MPI refuses that on a full node unless told otherwise; other launchers ignore these.
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none

exec hpcdl supervise --restarts=3 "$run" \
    mpirun -hostfile "$hostfile" -n "$((workers + 1))" \
    "$(command -v hpcdl)" train "$@" --out "$run" --resume
