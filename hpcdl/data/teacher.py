"""Generates a learnable dataset of any size from a random teacher network."""

import hashlib
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.manifest import VERSION, TaskName
from hpcdl.data.scaling import Scaling
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError
from hpcdl.files import cache_folder, refuse_occupied, written_whole

GENERATOR_VERSION = 1  # part of the cache key: raise it when the same settings give other data
PIECE_ROWS = 4096
SPLITS = ("train", "valid", "test")


class TeacherSettings(msgspec.Struct, frozen=True):
    samples: int = 50_000
    test_samples: int = 5_000  # in each of valid and test
    inputs: int = 32
    outputs: int = 10
    task: TaskName = "regress"
    seed: int = 0


class _TanhNetwork:
    def __init__(self, inputs: int, outputs: int, random: np.random.Generator) -> None:
        self._weights = [
            random.uniform(-1, 1, sides) * np.sqrt(6 / sum(sides))
            for sides in pairwise((inputs, 8 * inputs, 8 * inputs, outputs))
        ]

    def __call__(self, x: HostArray) -> HostArray:
        for weights in self._weights[:-1]:
            x = np.tanh(x @ weights)
        return np.asarray(x @ self._weights[-1])


def cached_teacher_data(settings: TeacherSettings) -> Path:
    """Return a folder in the cache that has the datasets train, valid and test."""
    if settings.task == "classify" and settings.outputs < 2:
        raise UserError("classes need --outputs of 2 or more.")
    key = hashlib.sha256(msgspec.json.encode([GENERATOR_VERSION, VERSION, settings])).hexdigest()
    folder = cache_folder("teacher") / key[:24]
    if not folder.exists():
        try:
            with written_whole(folder) as draft:
                _write(settings, draft)
        except UserError:
            if not folder.exists():  # otherwise another rank won the race, with the same data
                raise
    return folder


def copy_teacher_data(settings: TeacherSettings, folder: Path) -> None:
    refuse_occupied(folder)
    cached = cached_teacher_data(settings)
    with written_whole(folder.resolve()) as draft:
        shutil.copytree(cached, draft)


def _write(settings: TeacherSettings, folder: Path) -> None:
    width = settings.inputs
    random = np.random.default_rng(settings.seed)
    mixing = random.standard_normal((width, width))
    warp = _TanhNetwork(width, width, random)
    teacher = _TanhNetwork(width, settings.outputs, random)

    def inputs(split: str) -> Iterator[HostArray]:
        noise = np.random.default_rng([settings.seed, 1 + SPLITS.index(split)])
        total = settings.samples if split == "train" else settings.test_samples
        for start in range(0, total, PIECE_ROWS):
            yield warp(noise.standard_normal((min(PIECE_ROWS, total - start), width)) @ mixing.T)

    scaling = Scaling.fit(inputs("train"), width)
    classes = [str(i) for i in range(settings.outputs)] if settings.task == "classify" else []
    for split in SPLITS:
        with ShardWriter(folder / split, task=settings.task, classes=classes) as writer:
            for x in map(scaling.apply, inputs(split)):
                y = teacher(x)
                writer.append(x, y.argmax(axis=1) if classes else y, source="teacher")
