"""What the benchmarks share."""

import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl import ShardWriter
from hpcdl.config import load_config
from hpcdl.recipes import recipe_path

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def hpcdl(*arguments: object, timeout: float = 3600) -> str:
    """Runs the installed command, and returns what it printed."""
    command = [sys.executable, "-m", "hpcdl", *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=timeout
    ).stdout


def import_fashion_mnist(source: Path, folder: Path) -> tuple[Path, Path]:
    """The training and the test dataset."""
    datasets = folder / "train", folder / "t10k"
    for dataset in datasets:
        files = (f"{dataset.name}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
        hpcdl("import", "idx", *(source / name for name in files), "-o", dataset)
    return datasets


def random_images(path: Path, count: int, shape: tuple[int, ...], seed: int = 0) -> Path:
    """A dataset of ten classes, for timing."""
    random = np.random.default_rng(seed)
    with ShardWriter(path) as writer:
        writer.append(
            random.integers(256, size=(count, *shape), dtype=np.uint8), np.arange(count) % 10
        )
    return path


def tiny_settings(recipe: str) -> dict[str, Any]:
    """Overrides that make a recipe small enough for the stand-in driver."""
    settings: dict[str, Any] = {"batch.size": 4, "train.epochs": 1}
    if recipe.startswith("sleep"):
        settings["batch.length"] = 2

    def shrink(layers: Sequence[dict[str, Any]], key: str) -> None:
        for index, layer in enumerate(layers):
            width = "size" if layer["type"] in ("connected", "lstm") else "filters"
            if layer.get(width):
                settings[f"{key}.{index}.{width}"] = 4
            shrink(layer.get("body", ()), f"{key}.{index}.body")

    shrink(load_config(recipe_path(recipe), {}).layers, "layers")
    return settings


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def spread(values: Sequence[float], form: str) -> str:
    """The median, with the lowest and highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
