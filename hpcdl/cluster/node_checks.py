"""The doctor's checks of one node: its kernels, GPUs and file system."""

import fcntl
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.cluster.findings import Finding
from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.errors import UserError
from hpcdl.native.backends import host_backend, open_backend
from hpcdl.native.backends.base import Backend, HostArray
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.layers.base import Capacity
from hpcdl.native.stored import architecture_of
from hpcdl.native.trainer import Trainer

TOLERANCE = 1e-3  # of the largest gradient
MIN_FREE_BYTES = 1 << 30
PROBE_BYTES = 8 << 20

_FUSED = {"batchnorm": True, "activation": "leaky"}
_LAYERS: dict[str, list[dict[str, Any]]] = {
    "samples": [
        {"type": "conv2d", "filters": 5, **_FUSED},
        {"type": "maxpool", "size": 2},
        {"type": "dropout"},
        {"type": "connected", "size": 33, "activation": "tanh"},
    ],
    "utterances": [
        {"type": "conv1d", "filters": 5, **_FUSED},
        {"type": "avgpool", "size": 2},
        {"type": "lstm", "size": 7, "bidirectional": True},
    ],
}


def _gradients(ops: Backend) -> Iterator[HostArray]:
    """Takes a training step on images and one on speech, which together use every kind of op."""
    random, classes = np.random.default_rng(0), ("a", "b", "c")
    images = Batch(random.normal(size=(9, 6, 6, 3)), random.integers(3, size=9))
    speech = Batch(random.normal(size=(16 * 2, 4)), lengths=np.array([16, 16]), texts=["ab", "cc"])
    for schema, capacity, batch in (
        (Schema((6, 6, 3), "classify", classes), Capacity(9), images),
        (Schema((4,), "transcribe", classes, kind="utterances"), Capacity(2, 16), speech),
    ):
        layers = *_LAYERS[schema.kind], {"type": "connected"}
        spec = ModelSpec(layers, schema, Scaling.identity(), Scaling.identity(), longest_text=2)
        trainer = Trainer(spec, OptimizerSettings(), ops, capacity, most_steps=1)
        start = architecture_of(spec).initial_state(seed=0)
        ops.mirror(trainer.network.state).write(start)
        trainer.step(batch, rate=1.0)
        trainer.flush()
        yield ops.mirror(trainer.network.state).read() - start


def check_kernels(topic: str, ops: Backend) -> Finding:
    pairs = zip(_gradients(ops), _gradients(ReferenceBackend()), strict=True)
    error = np.max([np.abs(ours - true).max() / np.abs(true).max() for ours, true in pairs])
    if error < TOLERANCE:
        return Finding(topic, "ok", f"{ops.description}: a training step matches the reference")
    cure = "Reinstall hpcdl on this kind of node. If that does not help, avoid the node."
    return Finding(topic, "failed", f"{ops.description}: a step is off by {error:.0e}", cure)


def check_cpu() -> Finding:
    ops = host_backend()
    if ops.notices:
        return Finding("CPU kernels", "warning", ops.description, ops.notices[0])
    return check_kernels("CPU kernels", ops)


def check_gpu(index_on_node: int) -> Finding:
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*"))
    if not has_gpu and not importlib.util.find_spec("pycuda"):
        return Finding("GPU", "ok", "there is none, so workers train on the CPU")
    try:
        with closing(open_backend("cuda", index_on_node)) as ops:
            finding = check_kernels("GPU", ops)
            if finding.verdict == "ok" and ops.notices:
                return Finding("GPU", "warning", finding.detail, " ".join(ops.notices))
            return finding
    except UserError as error:
        cause = error.__cause__ or error
        return Finding("GPU", "failed" if has_gpu else "warning", "no GPU can be used", str(cause))


def check_folder(folder: Path) -> Iterator[Finding]:
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".hpcdl-doctor-") as file:
            began = time.perf_counter()
            file.write(os.urandom(1 << 16) * (PROBE_BYTES >> 16))
            file.flush()
            os.fsync(file.fileno())
            speed = PROBE_BYTES / (time.perf_counter() - began)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                cure = "Mount it with flock. Until then, a restart waits two minutes after a kill."
                yield Finding("file locks", "warning", f"{folder} does not support them", cure)
    except OSError as error:
        cure = "Keep runs in a folder that you can write to, and name it with --folder."
        yield Finding("file system", "failed", f"cannot write {folder}: {error.strerror}", cure)
        return
    free = shutil.disk_usage(folder).free
    detail = f"{folder} has {free / 2**30:,.0f} GiB free, and writes {speed / 1e6:,.0f} MB/s"
    if free < MIN_FREE_BYTES:
        yield Finding("file system", "warning", detail, "Make room for the checkpoints.")
    else:
        yield Finding("file system", "ok", detail)
