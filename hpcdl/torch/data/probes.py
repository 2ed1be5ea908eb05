"""Tells datasets apart: between ranks, between the starts of a run, and once it has finished."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from hpcdl.checkpoint.fingerprint import IF_RECORDED, Fingerprint
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.groups.sharding import is_dtensor
from hpcdl.torch.reach import attributes, reachable
from hpcdl.torch.state.generators import Generators
from hpcdl.torch.tensors import sums
from hpcdl.torch.trees import as_array

PROBES = 8  # samples that are compared between ranks
LEAST_DATA_ROWS = 100
MOST_VALUES = 1 << 28  # of an array that are hashed, evenly spread
MOST_FILES, MOST_FILE_BYTES = 20_000, 1 << 28  # beyond those bytes, size and time stand in


def sample_facts(dataset: Any, generators: Generators) -> Fingerprint:
    """Its length, and a few samples."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, PROBES).astype(int)).tolist()
    readings = []
    for _ in range(2):
        with generators.borrowed():
            generators.seed(0)
            readings.append({index: leaves(dataset[index]) for index in indices})
    return {"the dataset's length": str(len(dataset))} | steady_facts(*readings)


def steady_facts(first: Mapping[int, Any], second: Mapping[int, Any]) -> Fingerprint:
    """Of two readings of the `leaves` of some samples. Parts that differ are left out."""
    varying = {k for i in first for k, values in first[i].items() if second[i].get(k) != values}
    return {
        f"dataset[{index}]{key}": None if key in varying else values
        for index, own in first.items()
        for key, values in own.items()
    }


def leaves(sample: Any) -> dict[str, list[float]]:
    return dict(_leaves(sample))


def column_facts(dataset: Any) -> Fingerprint:
    """Of the arrays that it holds with a row for each sample. Only whole numbers must be exact."""
    facts: Fingerprint = {}
    for name, each in reachable({"dataset": dataset}):
        if (values := _values(each)) is None or len(each) != len(dataset):
            continue
        if values.dtype.kind == "f":
            total = np.abs(values).sum(dtype=np.float64, where=np.isfinite(values))
            facts[IF_RECORDED + name] = [float(total)]
        else:
            facts[IF_RECORDED + name] = xxh3_64(values.data).intdigest()
    return facts


def content_checksum(data: Any) -> str:
    """Of the arrays and long lists that it holds, and of the files and folders that it names."""
    digest, names = xxh3_64(), list[Any]()
    for _, each in reachable({"data": data}):
        if (values := _values(each)) is not None:
            digest.update(values.data)
        elif type(each) in (list, tuple):
            for item in _flat(each):
                values = _values(item)
                if values is not None or isinstance(item, str | int | float | Path):
                    digest.update(ascii(item).encode() if values is None else values.data)
                if isinstance(item, str | Path) and len(names) < MOST_FILES:
                    names.append(item)
        elif hasattr(type(each), "to_numpy") and hasattr(type(each), "columns"):  # a table
            digest.update(ascii(each.to_numpy().tolist()).encode())
        names += [each, *attributes(each).values()]
        if type(each).__module__.startswith("datasets."):  # Hugging Face's own checksum
            digest.update(str(attributes(each).get("_fingerprint")).encode())
    bytes_left = MOST_FILE_BYTES
    for path in islice(_files(names), MOST_FILES):
        with suppress(OSError):
            status = path.stat()
            bytes_left -= status.st_size
            stamp = f"{status.st_size} {status.st_mtime}".encode()
            digest.update(path.read_bytes() if bytes_left >= 0 else stamp)
    return digest.hexdigest()


def array_checksums(variables: Mapping[str, Any]) -> dict[str, str]:
    """For a loop that draws its own batches, most likely from the script's larger arrays."""
    arrays = {k: _values(v) for k, v in variables.items() if not isinstance(v, torch.nn.Parameter)}
    large = {k: v for k, v in arrays.items() if v is not None and len(v) >= LEAST_DATA_ROWS}
    return {f"the data in {name}": xxh3_64(each.data).hexdigest() for name, each in large.items()}


def batch_length(batch: Any) -> int:
    """The samples in a batch, by its first tensor."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    parts = [*batch.values()] if isinstance(batch, Mapping) else batch
    is_nested = isinstance(parts, list | tuple) and parts
    if is_nested and isinstance(parts[0], Sized) and not isinstance(parts[0], str):
        return batch_length(parts[0])
    return len(parts) if is_nested else 1


def _flat(node: Any) -> Iterator[Any]:
    if type(node) not in (list, tuple, dict):
        yield node
        return
    for part in node.values() if type(node) is dict else node:
        yield from _flat(part)


def _files(names: list[Any]) -> Iterator[Path]:
    """A folder counts unless the script works in it, or it holds a run."""
    texts = (os.fspath(each) for each in names[:MOST_FILES] if issubclass(type(each), str | Path))
    for path in map(Path, dict.fromkeys(texts)):
        with suppress(OSError, ValueError):
            if path.is_file():
                yield path
            elif path.is_dir() and not Path.cwd().is_relative_to(path.resolve()):
                found = sorted(islice(path.rglob("*"), MOST_FILES))
                yield from (
                    () if any(e.name == ".lock" for e in found) else filter(Path.is_file, found)
                )


def _values(candidate: Any) -> HostArray | None:
    """Of a tensor or an array of numbers. Of a huge one, only some rows."""
    kind = type(candidate)
    is_array = issubclass(kind, np.ndarray) and candidate.dtype.kind in "biuf"
    is_tensor = issubclass(kind, torch.Tensor) and not (
        candidate.is_sparse or is_dtensor(candidate)
    )
    if not (is_array or is_tensor) or not candidate.ndim:
        return None
    rows = candidate[:: math.prod(candidate.shape) // MOST_VALUES + 1]
    return np.ascontiguousarray(as_array(rows) if is_tensor else rows)


def _leaves(sample: Any, path: str = "") -> Iterator[tuple[str, list[float]]]:
    if isinstance(sample, Mapping):
        for key, value in sample.items():
            yield from _leaves(value, f"{path}[{key!r}]")
    elif isinstance(sample, tuple):
        for index, value in enumerate(sample):
            yield from _leaves(value, f"{path}[{index}]")
    elif isinstance(sample, list):  # its length may be random too
        parts = [values for each in sample for _, values in _leaves(each)]
        yield path, [sum(each[0] for each in parts), sum(each[1] for each in parts)]
    elif isinstance(sample, torch.Tensor):
        yield path, sums(sample.to_dense())
    elif isinstance(sample, str):
        yield path, [len(sample), zlib.crc32(sample.encode(errors="replace")) % 997]
    elif isinstance(sample, int | float) or hasattr(sample, "__array_interface__"):  # or an image
        array = np.asarray(sample)
        array = array if array.dtype.kind in "biufc" else np.zeros(1)
        yield path, sums(torch.from_numpy(np.array(array.real, np.float32).reshape(-1)))
