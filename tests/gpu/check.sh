#!/bin/bash
# Checks hpcdl on a GPU, from the folder that `make gpu-bundle` builds. It needs no network.
#
#   bash check.sh 1 RESULTS     correctness: doctor --gpu, the tests and compute-sanitizer
#   bash check.sh 2 RESULTS     speed: each recipe's step beside PyTorch's, and runs beside DDP
#
# A part takes at most 8 minutes, and continues after a failure. It writes a log of each check and
# summary.txt to RESULTS, and exits with 1 if a check failed.
#
#   PYTHON     the Python that has PyTorch, NumPy and h5py; python3 by default
#   CIFAR      a folder with train/CLASS/*.png and test/CLASS/*.png; without it, random images
#
# On the stand-in driver, which `make gpu-rehearsal` sets up, it uses tiny models and leaves out
# compute-sanitizer.
set -u
if [[ $# != 2 || $1 != [12] ]]; then
    echo "usage: bash check.sh 1|2 RESULTS" >&2
    exit 2
fi
part=$1 deadline=470 python=$(command -v "${PYTHON:-python3}") || exit
mkdir -p "$2" && results=$(realpath "$2") && prefix=$(mktemp -d) || exit
cifar=${CIFAR:+$(realpath "$CIFAR")}
trap 'rm -rf "$prefix"' EXIT
cd "$(dirname "$0")" || exit
summary=$results/summary.txt
: >"$summary"

# check NAME LOG SECONDS COMMAND... runs for that long, or until the part's time is up.
check() {
    local name=$1 log=$results/$2.log began=$SECONDS status=124 verdict
    local limit=$((deadline - began < $3 ? deadline - began : $3))
    shift 3
    echo "== $name" >>"$log"
    if ((limit > 0)); then
        # On SIGINT, pytest still names the tests that failed.
        timeout --signal=INT --kill-after=5 "$limit" "$@" >>"$log" 2>&1 </dev/null
        status=$?
    fi
    case $status in
        0) verdict=passed ;;
        124 | 137) verdict="FAILED: out of time" ;;
        *) verdict="FAILED: status $status" ;;
    esac
    printf '%-24s %4d s  %s\n' "$name" $((SECONDS - began)) "$verdict" | tee -a "$summary"
    return "$status"
}

# With --target, pip would leave out MPICH's library.
check install host 60 "$python" -m pip install --quiet --no-index --no-deps --ignore-installed \
    --no-warn-script-location --prefix "$prefix" wheels/*.whl || exit 1
packages=$(dirname "$(find "$prefix" -maxdepth 5 -name 'hpcdl-*.dist-info')")
library=$(find "$prefix" -maxdepth 3 -name libmpi.so.12)
export PATH=$(dirname "$library")/../bin:$PATH PYTHONPATH=$packages MPI4PY_LIBMPI=$library
export HPCDL_CACHE=$prefix/cache PYTHONUNBUFFERED=1

sizes=() doctor=("$python" -m hpcdl doctor --gpu) sanitizers=(memcheck racecheck synccheck)
if [[ -n ${STANDIN_KERNELS:-} ]]; then
    sizes=(--rehearse) sanitizers=()  # compute-sanitizer needs NVIDIA's driver
    doctor=("$python" -c 'import runpy; from hpcdl.cluster import gpu_checks as checks
checks.LANES, checks.WIDTH, checks.STEPS, checks.REPEATS = 3, 8, 12, 1
runpy.run_module("hpcdl", run_name="__main__")' doctor --gpu)
else
    check nvidia-smi host 20 nvidia-smi
fi

correctness() {
    # This also compiles the kernels, once for all that follows.
    check doctor doctor 120 "${doctor[@]}"
    local cores=$(nproc)
    local pytest=("$python" -m pytest -q -p no:cacheprovider --continue-on-collection-errors
        --gpu --timeout=200 --numprocesses=$((cores < 6 ? 1 : cores < 16 ? cores / 3 : 5)))
    check "CUDA tests" cuda-tests "$deadline" "${pytest[@]}" -m cuda \
        tests/native tests/easgd tests/cluster/test_commands.py &
    check "PyTorch tests" torch-tests "$deadline" "${pytest[@]}" --dist=loadfile tests/torch &
    # Only hpcdl's kernels are watched. NVIDIA's would take most of the time.
    local kernels=$("$python" -c 'from hpcdl.native.backends.signatures import signatures
print("|".join(signatures("cuda")))')
    for tool in "${sanitizers[@]}"; do
        check "$tool" "$tool" "$deadline" compute-sanitizer --tool "$tool" --error-exitcode 1 \
            --report-api-errors no --kernel-name "regex=^($kernels)\$" "${doctor[@]}" &
    done
    wait
}

# One check at a time, each in a process of its own, since a CUDA fault ends a process.
speed() {
    local runs=("$python" benchmarks/gpu_runs.py --fashion fashion-mnist ${cifar:+--cifar "$cifar"})
    for recipe in mlp resnet; do
        check "run of $recipe" runs 110 "${runs[@]}" "${sizes[@]}" "$recipe"
    done
    for recipe in mlp resnet cnn cifar speech sleep-features sleep mlp-muon teacher; do
        check "step of $recipe" steps 40 "$python" benchmarks/step.py --device cuda "${sizes[@]}" \
            "$recipe"
    done
    check "run of cnn" runs 110 "${runs[@]}" "${sizes[@]}" cnn
    cat "$results"/{steps,runs}.log
}

if ((part == 1)); then correctness; else speed; fi
echo "The logs are in $results."
! grep -q FAILED "$summary"
