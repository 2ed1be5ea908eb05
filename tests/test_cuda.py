"""The CUDA path beyond single ops: compilation, graphs, devices and faults."""

import ctypes
import re

import pytest

from hpcdl.backends.cuda.compiler import cubin, run_nvcc
from hpcdl.backends.signatures import signatures, source_folder
from hpcdl.config import OptimizerSettings
from hpcdl.nn.layers.base import Capacity
from hpcdl.run.model import load_model
from hpcdl.run.trainer import STEPS_IN_FLIGHT
from tests.cuda_standin import build
from tests.support import (
    assert_close,
    events,
    hpcdl,
    python,
    refusal,
    succeeded,
    summary,
    train,
)
from tests.test_network import MODELS, each_model, random_batch, started
from tests.test_resume import at_commit, finished, interrupted

pytestmark = pytest.mark.cuda
ON_CUDA = "train.device=cuda", "train.epochs=1"


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_long)
        for name in ("allocations", "kernel_launches", "graph_launches", "waits")
    ]


def counters():
    read = ctypes.CDLL("libcuda.so.1").standin_counters
    read.restype = ctypes.POINTER(Counters)
    return {name: getattr(read().contents, name) for name, _ in Counters._fields_}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_kernel_compiles(nvcc, architecture):
    image = cubin(architecture)
    assert [name for name in signatures("cuda") if f".text.{name}\0".encode() not in image] == []


def test_launch_signatures_are_those_that_nvcc_compiled(nvcc, tmp_path):
    run_nvcc("sm_90", "-ptx", tmp_path / "kernels.ptx")
    entries = re.findall(r"\.entry (\w+)\(([^)]*)\)", (tmp_path / "kernels.ptx").read_text())
    compiled = {
        name: re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", parameters)
        for name, parameters in entries
    }
    ptx_type = {"float32": "f32", "int32": "u32", "int64": "u64", "void384": "b8"}
    assert compiled == {
        name: ["u64" if each.is_array else ptx_type[each.dtype.name] for each in parameters]
        for name, parameters in signatures("cuda").items()
    }


def test_each_family_of_ops_has_a_file_on_both_sides():
    cpu = {path.stem for path in source_folder("cpu").glob("*.c")} - {"machine", "blas"}
    assert cpu == {path.stem for path in source_folder("cuda").glob("*.cu")}


def counted_steps(trainer, batches):
    before = counters()
    for batch in batches:
        trainer.step(batch, 0.01)
    return {name: count - before[name] for name, count in counters().items()}


@each_model
def test_a_step_is_one_graph_launch_with_no_allocation_and_no_wait(standin, cuda, random, model):
    trainer, _ = started(cuda, model, OptimizerSettings(clip_norm=1.0))
    batches = [random_batch(random, model, full=True) for _ in range(2 + STEPS_IN_FLIGHT)]
    counted_steps(trainer, batches[:2])
    trainer.take_losses()
    change = counted_steps(trainer, batches[2:])
    assert change == dict.fromkeys(change, 0) | {"graph_launches": STEPS_IN_FLIGHT}


def test_utterances_of_changing_length_share_a_few_graphs(standin, cuda, random):
    model = MODELS["speech"]
    trainer, _ = started(cuda, model, OptimizerSettings(), Capacity(3, 32))

    def batches(*lengths):
        return [random_batch(random, model, Capacity(3, steps), full=True) for steps in lengths]

    counted_steps(trainer, batches(16, 16, 24, 24, 32, 32))
    change = counted_steps(trainer, batches(*range(12, 33)))
    assert (change["allocations"], change["kernel_launches"], change["graph_launches"]) == (
        0,
        0,
        21,
    )
    assert len({cuda.padded_steps(steps) for steps in range(1, 2001)}) < 50


def test_three_ranks_train_as_the_cpu_does(cuda_environment, data, tmp_path):
    for device in "cpu", "cuda":
        settings = "train.epochs=1", "easgd.mode=sync", f"train.device={device}"
        options = {"splits": ["test"], "ranks": 3, "env": cuda_environment}
        succeeded(train(data, tmp_path / device, *settings, **options))
        assert summary(tmp_path / device)["device"] == device
    states = [load_model(tmp_path / device / "final.h5").state for device in ("cuda", "cpu")]
    assert_close(*states, 1e-3)
    on_gpu = hpcdl(
        "evaluate", tmp_path / "cuda", data / "test", "--device=cuda", env=cuda_environment
    )
    assert f"accuracy {summary(tmp_path / 'cuda')['test']['accuracy']:.4f}" in succeeded(on_gpu)


def test_tf32_changes_only_the_rounding(standin, data, tmp_path):
    for choice in "true", "false":
        succeeded(train(data, tmp_path / choice, *ON_CUDA, f"train.tf32={choice}", env=standin))
    rounded, exact = (load_model(tmp_path / name / "final.h5").state for name in ("true", "false"))
    assert 1e-6 < abs(rounded - exact).max() < 1e-2


def test_asynchronous_training_learns(cuda_environment, data, tmp_path):
    options = {"splits": ["test"], "ranks": 3, "env": cuda_environment}
    settings = "train.epochs=2", "train.repeatable=true", "easgd.overlap=true"
    for device in "auto", "cpu":
        succeeded(train(data, tmp_path / device, f"train.device={device}", *settings, **options))
    result = summary(tmp_path / "auto")
    assert (result["device"], result["samples"]) == ("cuda", 2002)
    assert result["test"]["accuracy"] > 0.9
    assert_close(
        *(load_model(tmp_path / name / "final.h5").state for name in ("auto", "cpu")), 1e-3
    )


def test_a_run_resumes_on_the_other_device(cuda_environment, data, tmp_path):
    options = {"resume": True, "env": cuda_environment, "splits": ["test"]}
    for device in "cuda", "cpu":
        result = train(data, tmp_path, f"train.device={device}", before=at_commit(9), **options)
        assert interrupted(result, tmp_path)["device"] == device
    finished(train(data, tmp_path, "train.device=cuda", **options), tmp_path)
    assert summary(tmp_path)["test"]["accuracy"] > 0.9


def test_case_11_more_workers_than_gpus(standin, data, tmp_path):
    log, out = tmp_path / "contexts", tmp_path / "run"
    env = standin | {"STANDIN_DEVICES": "2", "STANDIN_CONTEXT_LOG": str(log)}
    printed = succeeded(train(data, out, *ON_CUDA, ranks=4, env=env))
    gpus = [each["hardware_id"] for each in events(out, "start")[0]["ranks"]]
    assert gpus == ["0000:00:00.0", "0000:01:00.0", "0000:00:00.0"]
    assert "Ranks 1, 3 share one GPU" in printed
    assert sorted(log.read_text().split()) == ["1", "2", "3"]


def test_case_11_one_gpu_for_each_task_and_none_for_rank_0(standin, data, tmp_path):
    before = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = str(rank) if rank else ''"
    env = standin | {"STANDIN_DEVICES": "3"}
    printed = succeeded(train(data, tmp_path, *ON_CUDA, ranks=3, env=env, before=before))
    gpus = [each["hardware_id"] for each in events(tmp_path, "start")[0]["ranks"]]
    assert gpus == ["0000:01:00.0", "0000:02:00.0"]
    assert "share" not in printed


@pytest.mark.parametrize("locks", [True, False])
def test_case_12_many_ranks_meet_a_cold_kernel_cache(nvcc, tmp_path, locks):
    code = f"""
        import fcntl, hashlib, os
        from hpcdl.backends.cuda.compiler import cubin
        def no_locks(*_): raise OSError(38, "Function not implemented")
        if not {locks}: fcntl.flock = no_locks
        image = cubin("sm_90")
        os.write(1, f"{{len(image)}} {{image.count(b'.text.')}}\\n".encode())
    """
    seen = succeeded(python(code, ranks=4, env={"HPCDL_CACHE": str(tmp_path)})).splitlines()
    (cached,) = (path for path in (tmp_path / "kernels").iterdir() if path.suffix != ".lock")
    assert seen == [f"{cached.stat().st_size} {cubin('sm_90').count(b'.text.')}"] * 4


def test_a_warm_cache_needs_no_nvcc(nvcc, monkeypatch):
    image = cubin("sm_90")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", "/nonexistent")
    assert cubin("sm_90") == image


@pytest.mark.parametrize("ranks", [None, 3])
def test_case_13_a_fault_shows_its_own_error(standin, data, tmp_path, ranks):
    result = train(data, tmp_path, *ON_CUDA, ranks=ranks, env=standin | {"STANDIN_FAULT_AT": "3"})
    assert result.returncode == 1
    assert "an illegal memory access was encountered" in result.stderr
    assert "context stack was not empty" not in result.stderr
    assert summary(tmp_path)["status"] == "failed"


@pytest.mark.parametrize("ranks", [None, 3])
def test_cuda_never_falls_back(cuda_environment, data, tmp_path, ranks):
    env = cuda_environment | {"CUDA_VISIBLE_DEVICES": ""}
    message = refusal(train(data, tmp_path / "run", *ON_CUDA, ranks=ranks, env=env))
    assert 'the device is "cuda", but' in message
    assert not (tmp_path / "run").exists()


def test_auto_says_why_it_took_the_cpu(cuda_environment, data, tmp_path):
    env = cuda_environment | {"CUDA_VISIBLE_DEVICES": ""}
    assert "Using the CPU, since" in succeeded(train(data, tmp_path, "train.device=auto", env=env))


def test_a_model_too_large_for_the_gpu_is_refused(standin, data, tmp_path):
    env = standin | {"STANDIN_MOST_MEGABYTES": "40"}
    message = refusal(train(data, tmp_path / "run", *ON_CUDA, "layers.0.size=1000000", env=env))
    assert "has no room" in message


PLANTED_BUGS = {
    "": "__shared__ float s[256]; s[threadIdx.x] = 1; __syncthreads(); x[thread_index()] = s[3];",
    "a race": "__shared__ float s[256]; s[threadIdx.x] = 1; x[thread_index()] = s[0];",
    "a race in": "if (threadIdx.x == 0) x[0] = blockIdx.x;",
    "out of bounds": "x[thread_index() + 1] = 0;",
    "uninitialised": "__shared__ float s[2]; if (x[0]) s[1] = 1; x[1] = s[threadIdx.x / 256];",
    "a barrier": "if (threadIdx.x < 32) __syncthreads();",
    "a shuffle": "if (threadIdx.x < 7) x[thread_index()] = warp_sum(1);",
}


@pytest.mark.parametrize(("finding", "body"), PLANTED_BUGS.items())
def test_the_standin_finds_planted_bugs(standin, finding, body):
    source = f'#include "common.cuh"\nKERNEL void clamp(float *x, long, float) {{ {body} }}\n'
    others = [name for name in signatures("cuda") if name != "clamp"]
    source += "".join(f"KERNEL void {name}(int) {{}}\n" for name in others)
    code = """
        from hpcdl.backends.cuda import open_cuda
        ops = open_cuda(0)
        x = ops.zeros((512,))
        ops.clamp(x, 1.0)
        ops.mirror(x).read()
    """
    result = python(code, env=standin | {"STANDIN_KERNELS": str(build.kernel_library(source))})
    assert (result.returncode != 0) == bool(finding), result.stderr
    assert finding in result.stderr
