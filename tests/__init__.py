import os

# Tests run two at a time and start many processes. Idle BLAS threads would spin on their cores,
# and each process would compile hpcdl anew.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
