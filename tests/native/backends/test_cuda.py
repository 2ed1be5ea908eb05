"""The CUDA path beyond single ops: compilation, graphs, devices and faults."""

import ctypes
import gc
import json
import os
import re
import shutil
from importlib.resources import files
from unittest.mock import patch

import numpy as np
import pytest

from hpcdl import UserError, load
from hpcdl import train as train_in_python
from hpcdl.cluster.gpu_checks import OPS
from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Picks
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import Backend
from hpcdl.native.backends.cuda import compiler
from hpcdl.native.backends.cuda.compiler import cubin, cubin_path
from hpcdl.native.backends.cuda.libraries import LibraryError
from hpcdl.native.backends.mig import mig_instance, take_mig_instance
from hpcdl.native.backends.signatures import signatures, source_folder
from hpcdl.native.layers.base import Capacity
from hpcdl.native.stored import load_model
from hpcdl.native.trainer import UPLOADS_IN_FLIGHT
from tests.checkpoint.test_resume import at_commit, finished, interrupted
from tests.cuda_standin import build
from tests.native.backends.test_ops_sequences import check_convolution
from tests.native.test_network import (
    CAPACITY,
    MODELS,
    assert_same_state,
    each_model,
    layer,
    model_spec,
    random_batch,
    started,
    train_both,
)
from tests.support import (
    assert_close,
    events,
    get,
    hpcdl,
    python,
    refusal,
    succeeded,
    summary,
    train,
    write_dataset,
)

pytestmark = pytest.mark.cuda
BACKENDS = files("hpcdl.native.backends")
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


@pytest.mark.parametrize(
    ("architecture", "is_bfloat16"), [("sm_75", False), ("sm_80", True), ("sm_90", False)]
)
def test_every_kernel_compiles(nvrtc, architecture, is_bfloat16):
    driver = int(float(nvrtc.version)) * 1000  # the stand-in's, so that other tests share the cubin
    image, names = cubin(architecture, is_bfloat16, driver), build.kernel_names(is_bfloat16)
    assert [name for name in names if f".text.{name}\0".encode() not in image] == []


def test_launch_signatures_are_those_that_nvrtc_compiled(nvrtc):
    ptx = nvrtc.compile("compute_90", False, "PTX").decode()
    compiled = {
        name: re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", parameters)
        for name, parameters in re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx)
    }
    ptx_type = {"float32": "f32", "int32": "u32", "int64": "u64", "void384": "b8"}
    assert compiled == {
        name: ["u64" if each.is_array else ptx_type[each.dtype.name] for each in parameters]
        for name, parameters in signatures("cuda").items()
    }


def test_each_family_of_ops_has_a_file_on_both_sides():
    host_only = {"all", "machine", "exchange", "winograd"}
    cpu = {path.stem for path in source_folder("cpu").glob("*.c")} - host_only
    assert cpu == {path.stem.split("_")[0] for path in source_folder("cuda").glob("*.cu")}


def test_a_kernel_with_one_launcher_has_the_same_parameters_on_both_sides():
    launched = re.findall(r'_launch\(\s*"(\w+)"', (BACKENDS / "compiled.py").read_text())
    assert len(launched) > 10
    for name in launched:
        assert signatures("cpu")[name] == signatures("cuda")[name], name


def test_every_cuda_kernel_has_a_launcher():
    launchers = "".join(each.read_text() for each in BACKENDS.rglob("*.py"))
    assert [name for name in signatures("cuda") if f'"{name}"' not in launchers] == []


def from_one_pool(batches):
    pool, ends = (
        np.concatenate([each.x for each in batches]),
        np.cumsum([len(b.x) for b in batches]),
    )
    return [
        batch._replace(x=Picks.of(pool, np.arange(end - len(batch.x), end), [Scaling.identity()]))
        for batch, end in zip(batches, ends, strict=True)
    ]


def counted_steps(trainer, batches):
    gc.disable()  # freeing an earlier test's pinned memory would count as a wait
    try:
        before = counters()
        for batch in batches:
            trainer.step(batch, 0.01)
        after = counters()
    finally:
        gc.enable()
    return {name: count - before[name] for name, count in after.items()}


@each_model
def test_four_steps_are_a_gather_and_a_graph_with_no_allocation_and_no_wait(
    standin, cuda, random, model
):
    trainer, _ = started(cuda, model, OptimizerSettings(clip_norm=1.0))
    batches = from_one_pool([random_batch(random, model, full=True) for _ in range(8)])
    counted_steps(trainer, batches)
    trainer.take_losses()
    change = counted_steps(trainer, batches * (UPLOADS_IN_FLIGHT // 2))
    launches = dict.fromkeys(["kernel_launches", "graph_launches"], UPLOADS_IN_FLIGHT)
    assert change == dict.fromkeys(change, 0) | launches


@each_model
def test_steps_that_share_a_graph_train_as_the_cpu_does(cuda, random, model):
    batches = from_one_pool([random_batch(random, model, full=i != 9) for i in range(11)])
    results = []
    for ops in cuda, host_backend():
        trainer, _ = started(ops, model, OptimizerSettings(name="adam", epsilon=1e-3))
        for step, batch in enumerate(batches):
            trainer.step(batch, 0.001 * step)
        results.append((np.array(trainer.take_losses()), get(ops, trainer.network.state)))
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected, 1e-4)


def test_utterances_of_changing_length_share_a_few_graphs(standin, cuda, random):
    model = MODELS["speech"]
    trainer, _ = started(cuda, model, OptimizerSettings(), Capacity(3, 32))
    lengths = (
        16,
        24,
        32,
        16,
        24,
        32,
        *np.transpose([range(12, 17), range(17, 22), range(28, 33)]).flat,
    )
    batches = from_one_pool([random_batch(random, model, Capacity(3, n), True) for n in lengths])
    counted_steps(trainer, batches[:7])
    change = counted_steps(trainer, batches[7:])
    assert (change["allocations"], change["kernel_launches"], change["graph_launches"]) == (
        0,
        14,
        14,
    )
    assert len({cuda.padded_steps(steps) for steps in range(1, 2001)}) < 50


def test_an_lstm_pass_takes_as_many_launches_for_any_number_of_steps(standin, cuda, random):
    def launches(steps):
        model = model_spec([layer("lstm", size=8), layer("connected")], (3,), kind="recordings")
        trainer, _ = started(cuda, model, OptimizerSettings(), Capacity(2, steps))
        for _ in range(2):
            before = counters()["kernel_launches"]
            trainer.step(random_batch(random, model, Capacity(2, steps)), 0.01)
            trainer.take_losses()
        return counters()["kernel_launches"] - before

    assert launches(3) == launches(20)


@pytest.fixture
def small_samples(monkeypatch):
    for name, limit in {"MOST_VALUES": 400, "MOST_SIDE": 8, "MOST_LANES": 2}.items():
        monkeypatch.setattr(f"hpcdl.native.backends.cuda.comparison.{name}", limit)


@each_model
def test_the_first_use_checks_do_not_grow_with_the_batch(cuda, random, small_samples, model):
    def downloaded(lanes):
        capacity = CAPACITY[model.schema.kind]._replace(lanes=lanes)
        trainer, _ = started(cuda, model, OptimizerSettings(), capacity)
        cuda.load_pool(np.zeros(1 << 16, np.float32))  # whose mirror is not a check's
        with patch.object(cuda, "mirror", wraps=cuda.mirror) as mirror:
            trainer.step(random_batch(random, model, capacity), 0.01)
            trainer.take_losses()
        return max(call.args[0].size for call in mirror.call_args_list)

    assert downloaded(32) >= downloaded(128) > 0


@each_model
def test_a_check_on_a_sample_leaves_no_trace(cuda, random, small_samples, model):
    capacity = CAPACITY[model.schema.kind]._replace(lanes=9)
    batches = [random_batch(random, model, capacity) for _ in range(2)]
    trainer, losses, twin, expected = train_both(
        cuda, model, OptimizerSettings(), batches, capacity
    )
    assert_close(losses, expected)
    assert_same_state(cuda, model, trainer, twin)


def test_the_plain_convolution_unfolds_a_few_images_at_a_time(cuda, random, monkeypatch):
    monkeypatch.setattr("hpcdl.native.backends.cuda.plain.MOST_UNFOLDED", 2 * 63 * 27)
    monkeypatch.setattr(cuda, "_cudnn", None)
    check_convolution(cuda, random, (5, 7, 9, 3), 5, (3, 3), (1, 1), (1, 1))
    assert cuda._temporaries["patches"].nbytes == 4 * 2 * 63 * 27


def test_a_library_may_refuse_a_batch_whose_sample_it_took(cuda, random, monkeypatch):
    def convolve(direction, arrays, window, tf32, plain=cuda._cudnn.convolve):
        if window.images > 2:
            raise LibraryError("too large")
        plain(direction, arrays, window, tf32)

    monkeypatch.setattr("hpcdl.native.backends.cuda.comparison.MOST_VALUES", 4000)
    monkeypatch.setattr(cuda._cudnn, "convolve", convolve)
    check_convolution(cuda, random, (5, 7, 9, 3), 5, (3, 3), (1, 1), (1, 1))
    assert ["was refused (too large)" in cuda.notices.pop() for _ in range(2)] == [True, True]


@pytest.fixture
def train_here(standin, monkeypatch, capfd):
    """Like `train`, but without starting a process. It returns what was printed."""

    def run(data, out, settings=(), env=None, **splits):
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        overrides = {"train.device": "cuda", **dict(settings)}
        train_in_python(data / "small.toml", data / "train", out, overrides=overrides, **splits)
        return capfd.readouterr().out

    return run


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


def test_tf32_rounds_in_training_and_never_in_scoring(train_here, data, tmp_path):
    for name, choice in ("true", True), ("false", False):
        settings = {"train.epochs": 1, "train.tf32": choice}
        train_here(data, tmp_path / name, settings, test=data / "test")
    rounded, exact = (load_model(tmp_path / name / "final.h5").state for name in ("true", "false"))
    assert 1e-6 < abs(rounded - exact).max() < 1e-2
    in_float32 = load(tmp_path / "true").evaluate(data / "test")["loss"]
    assert summary(tmp_path / "true")["test"]["loss"] == pytest.approx(in_float32, rel=1e-6)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_resumes_on_the_other_device(cuda_environment, data, tmp_path):
    options = {"resume": True, "env": cuda_environment, "splits": ["test"]}
    for device in "cuda", "cpu":
        result = train(data, tmp_path, f"train.device={device}", before=at_commit(9), **options)
        assert interrupted(result, tmp_path)["device"] == device
    finished(train(data, tmp_path, "train.device=cuda", **options), tmp_path)
    assert summary(tmp_path)["test"]["accuracy"] > 0.9


def test_workers_that_share_a_gpu_are_named(standin, data, tmp_path):
    log, out = tmp_path / "contexts", tmp_path / "run"
    env = standin | {"STANDIN_DEVICES": "2", "STANDIN_CONTEXT_LOG": str(log)}
    printed = succeeded(train(data, out, *ON_CUDA, ranks=4, env=env))
    gpus = [each["hardware_id"] for each in events(out, "start")[0]["ranks"]]
    assert gpus == ["0000:00:00.0", "0000:01:00.0", "0000:00:00.0"]
    assert "Ranks 1, 3 share one GPU" in printed
    assert sorted(log.read_text().split()) == ["1", "2", "3"]


def test_workers_take_the_instances_of_a_split_gpu_in_turn(monkeypatch):
    for worker, instance in enumerate(["MIG-a", "MIG-b", "MIG-a"]):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
        take_mig_instance(worker)
        assert mig_instance() == instance
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    take_mig_instance(1)
    assert (mig_instance(), os.environ["CUDA_VISIBLE_DEVICES"]) == ("", "0,1")


def test_trials_side_by_side_take_a_gpu_each(standin, data, tmp_path):
    options = "--try=optimizer.lr=0.01,0.02", "--set=train.device=cuda", "--set=train.epochs=1"
    command = "sweep", data / "small.toml", "--data", data / "test", "--out", tmp_path, *options
    wait = """
        import time, hpcdl.study.sweep as sweep
        sweep.next_settings = lambda *given, f=sweep.next_settings: time.sleep(1) or f(*given)
    """
    succeeded(hpcdl(*command, ranks=2, env=standin | {"STANDIN_DEVICES": "2"}, before=wait))
    starts = [events(tmp_path / f"trial-00{number}", "start")[0] for number in range(2)]
    assert {each["ranks"][0]["hardware_id"] for each in starts} == {"0000:00:00.0", "0000:01:00.0"}


def test_each_task_takes_its_one_gpu_and_rank_0_none(standin, data, tmp_path):
    before = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = str(rank) if rank else ''"
    env = standin | {"STANDIN_DEVICES": "3"}
    printed = succeeded(train(data, tmp_path, *ON_CUDA, ranks=3, env=env, before=before))
    gpus = [each["hardware_id"] for each in events(tmp_path, "start")[0]["ranks"]]
    assert gpus == ["0000:01:00.0", "0000:02:00.0"]
    assert "share" not in printed


@pytest.mark.parametrize("locks", [True, False])
def test_many_ranks_can_fill_a_cold_kernel_cache_at_once(nvrtc, tmp_path, monkeypatch, locks):
    source = '#include "bias.cu"'
    monkeypatch.setattr(compiler, "whole_source", lambda: source)
    kernels = nvrtc.compile("sm_90", False).count(b".text.")
    code = f"""
        import fcntl, os, time
        from hpcdl.native.backends.cuda import compiler
        compiler.whole_source = lambda: time.sleep(0.5) or {source!r}  # so that the ranks overlap
        def no_locks(*_): raise OSError(38, "Function not implemented")
        if not {locks}: fcntl.flock = no_locks
        image = compiler.cubin("sm_90")
        os.write(1, f"{{len(image)}} {{image.count(b'.text.')}}\\n".encode())
    """
    seen = succeeded(python(code, ranks=4, env={"HPCDL_CACHE": str(tmp_path)})).splitlines()
    (cached,) = (path for path in (tmp_path / "kernels").iterdir() if path.suffix != ".lock")
    assert seen == [f"{cached.stat().st_size} {kernels}"] * 4 and kernels


def test_a_gpu_run_needs_no_nvcc_and_its_cache_follows_the_driver(standin, data, tmp_path):
    env = standin | {"PATH": "", "CUDA_HOME": "/nonexistent", "HPCDL_CACHE": str(tmp_path)}
    (tmp_path / "kernels").mkdir()
    shutil.copy(cubin_path("sm_75", False, 13000), tmp_path / "kernels")  # saves one compilation
    for driver in "13000", "13010":
        older = {"STANDIN_DRIVER": driver, "STANDIN_CAPABILITY": "75"}
        succeeded(train(data, tmp_path / driver, *ON_CUDA, "batch.size=500", env=env | older))
    assert len(list(tmp_path.glob("kernels/*.cubin"))) == 2


def test_libraries_that_are_newer_than_the_driver_are_refused(standin, data, tmp_path):
    env = standin | {"STANDIN_DRIVER": "12040"}
    message = refusal(train(data, tmp_path / "run", *ON_CUDA, env=env))
    assert "the driver runs CUDA 12.4 at most" in message and "'.[cuda12]'" in message


def test_bfloat16_needs_a_card_that_has_it(train_here, data, tmp_path):
    with pytest.raises(UserError, match="an A100 or later"):
        train_here(data, tmp_path, {"train.precision": "bfloat16"}, {"STANDIN_CAPABILITY": "75"})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    x = random.integers(256, size=(40, 5, 4, 3), dtype=np.uint8)
    write_dataset(folder / "train", x, random.integers(3, size=40))
    (folder / "small.toml").write_text(
        """
        train = { epochs = 2, device = "cpu" }
        batch = { size = 4 }
        augment = { shift = 1, flip = true }
        layers = [
            { type = "conv2d", filters = 4, batchnorm = true, activation = "tanh" },
            { type = "maxpool", size = 2 },
            { type = "conv2d", filters = 4, size = 2 },
            { type = "connected" },
        ]
        """
    )
    train_in_python(folder / "small.toml", folder / "train", folder / "on the cpu", quiet=True)
    return folder


@pytest.mark.parametrize(
    ("fault", "notice"),
    [
        ({}, ""),
        ({"STANDIN_WRONG": "cudnnConvolutionBackwardData"}, "conv_backward differs from the plain"),
        ({"STANDIN_REFUSES": "cudnnConvolutionForward"}, "conv_forward was refused"),
        ({"STANDIN_WRONG": "cublasGemmEx"}, "matmul differs from the plain"),
        ({"STANDIN_CUDNN_CUDA": "14000"}, "Convolutions use the slower plain kernels"),
    ],
)
def test_a_library_that_fails_is_named_and_replaced(
    train_here, images, tmp_path, monkeypatch, fault, notice
):
    monkeypatch.setattr("hpcdl.native.backends.cuda.comparison.MOST_VALUES", 200)
    printed = train_here(images, tmp_path, env=fault)
    assert printed.count("slower plain") == bool(notice) and notice in printed
    runs = tmp_path, images / "on the cpu"
    assert_close(*(load_model(run / "final.h5").state for run in runs), 1e-4)


def test_bfloat16_on_three_ranks_with_pushes_that_leave_between_steps(
    cuda_environment, data, tmp_path
):
    """A real card copies so small a model at once, so here a copy lasts until the next step."""
    count_them = f"""
        import time
        from hpcdl.native.replica import ArrayReplica
        from hpcdl.engine.protocol.asynchronous import AsyncWorker as Worker
        def download(self, plain=ArrayReplica.download):
            global done_at
            done_at = time.monotonic() + 0.1  # if no lease follows
            plain(self)
        def is_downloaded(self):
            return time.monotonic() > done_at
        def noting(self, plain=Worker._before_step):
            global done_at
            was_leaving, changed, done_at = self._leaving, plain(self), 0
            if was_leaving and not self._leaving:
                open({str(tmp_path / "overlapped")!r}, "w").close()
            return changed
        ArrayReplica.download, ArrayReplica.is_downloaded = download, is_downloaded
        Worker._before_step = noting
    """
    settings = "train.device=cuda", "train.precision=auto", "easgd.overlap=true", "easgd.tau=6"
    options = {"splits": ["test"], "ranks": 3, "env": cuda_environment, "before": count_them}
    printed = succeeded(train(data, tmp_path / "run", *settings, **options))
    result = summary(tmp_path / "run")
    assert (result["precision"], result["samples"]) == ("bfloat16", 3003)
    assert result["test"]["accuracy"] > 0.9 and 0 < result["gpu_busy"] < 1
    assert "slower plain" not in printed
    assert (tmp_path / "overlapped").exists()


@pytest.mark.parametrize("mode", ["gradients", "rounds"])
def test_workers_in_lockstep_give_the_weights_of_the_cpu(cuda_environment, data, tmp_path, mode):
    helpers = "from hpcdl.engine.protocol import rounds\nrounds.LEAST_SHARED_FLOPS = 1"
    for device in "cpu", "cuda":
        settings = "train.epochs=1", "train.repeatable=true", "batch.size=48", f"easgd.mode={mode}"
        options = {"ranks": 3, "env": cuda_environment, "before": helpers}
        succeeded(train(data, tmp_path / device, *settings, f"train.device={device}", **options))
    ours, expected = (load_model(tmp_path / each / "final.h5").state for each in ("cuda", "cpu"))
    assert_close(ours, expected, 1e-3)


COPY_ENDS_AS_THE_LEASE_COMES = """
    from hpcdl.engine.protocol.asynchronous import AsyncWorker as Worker
    from hpcdl.engine.transport.worker import Uplink
    def has_come(self, kind, plain=Uplink.has_come):
        Worker.is_downloading = False
        return plain(self, kind)
    def answer(self, plain=Worker.answer):
        answer = plain(self)
        Worker.is_downloading = self._leaving is not None
        return answer
    Uplink.has_come, Worker.answer = has_come, answer
"""


@pytest.mark.parametrize("before", ["", COPY_ENDS_AS_THE_LEASE_COMES], ids=["any time", "a race"])
def test_divergence_is_reported_from_a_push_that_left_late(
    cuda_environment, data, tmp_path, before
):
    settings = *ON_CUDA, "easgd.overlap=true", "optimizer.lr=1e30", "schedule.warmup=0"
    result = train(data, tmp_path, *settings, ranks=3, env=cuda_environment, before=before)
    assert "became NaN or infinite" in refusal(result, 1)
    assert np.isfinite(load_model(tmp_path / "last.h5").state).all()


SMALL_CASES = """
    from hpcdl.cluster import gpu_checks
    gpu_checks.LANES, gpu_checks.WIDTH, gpu_checks.STEPS, gpu_checks.REPEATS = 3, 8, 12, 1
"""


def test_the_doctor_checks_every_op_in_both_precisions(cuda_environment):
    result = hpcdl("doctor", "--gpu", "--json", before=SMALL_CASES, env=cuda_environment)
    findings = json.loads(succeeded(result))
    assert {each["verdict"] for each in findings} == {"ok"}
    assert [each["topic"] for each in findings[2:]] == [*OPS, *OPS]
    public = {name for name in vars(Backend) if name.endswith(("_forward", "_backward"))}
    ops = {name for name in public | Backend.__abstractmethods__ if not name.startswith("_")}
    assert set(OPS) >= ops - {"zeros", "mirror"}


def test_the_doctor_finds_a_wrong_op_and_a_fallback(standin):
    wrong = """
    from hpcdl.native.backends.cuda.backend import CudaBackend
    CudaBackend.clamp = lambda *_: None
    """
    env = standin | {"STANDIN_WRONG": "cudnnConvolutionForward", "STANDIN_CAPABILITY": "75"}
    result = hpcdl("doctor", "--gpu", before=SMALL_CASES + wrong, env=env)
    assert result.returncode == 1
    assert re.findall(r"(?m)^(failed|warning) +(\w+)", result.stdout) == [
        ("failed", "clamp"),
        ("warning", "fallback"),
    ]


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_fault_shows_its_own_error(standin, data, tmp_path, ranks):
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


def test_a_model_too_large_for_the_gpu_is_refused(train_here, data, tmp_path):
    with pytest.raises(UserError, match="has no room"):
        train_here(data, tmp_path, {"layers.0.size": 1000000}, {"STANDIN_MOST_MEGABYTES": "40"})


PLANTED_BUGS = {
    "": "__shared__ float s[256]; s[threadIdx.x] = 1; __syncthreads(); x[thread_index()] = s[3];",
    "a race": "__shared__ float s[256]; s[threadIdx.x] = 1; x[thread_index()] = s[0];",
    "a race in": "if (threadIdx.x == 0) x[0] = blockIdx.x;",
    "out of bounds": "x[thread_index() + 1] = 0;",
    "uninitialised": "__shared__ float s[2]; if (x[0]) s[1] = 1; x[1] = s[threadIdx.x / 256];",
    "misaligned": "*(volatile double *)(x + 1) = 0;",
    "a barrier": "if (threadIdx.x < 32) __syncthreads();",
    "a shuffle": "if (threadIdx.x < 7) x[thread_index()] = warp_sum(1);",
}


@pytest.mark.parametrize(("finding", "body"), PLANTED_BUGS.items())
def test_the_standin_finds_planted_bugs(standin, finding, body):
    source = f'#include "common.cuh"\nKERNEL void clamp(float *x, long, float) {{ {body} }}\n'
    code = """
        from hpcdl.native.backends.cuda import open_cuda
        ops = open_cuda(0)
        x = ops.zeros((512,))
        ops.clamp(x, 1.0)
        ops.mirror(x).read()
    """
    result = python(code, env=standin | {"STANDIN_KERNELS": str(build.kernel_library(source))})
    assert (result.returncode != 0) == bool(finding), result.stderr
    assert finding in result.stderr
