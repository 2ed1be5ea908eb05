"""What `hpcdl inspect` shows about a dataset, a run or a model, as JSON and as text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import msgspec
import numpy as np

from hpcdl.checkpoint.model import Model
from hpcdl.checkpoint.run_dir import model_path, model_paths
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import target_names
from hpcdl.data.splitting import group_key
from hpcdl.errors import some
from hpcdl.monitor.console import metrics_line
from hpcdl.monitor.records import is_run, read_summary
from hpcdl.native.backends.base import HostArray
from hpcdl.native.stored import architecture_of, layers_of, load_model
from hpcdl.text import aligned, printable

ROLES = {
    "weight": "weights",
    "bias": "biases",
    "norm.weight": "scales",
    "norm.bias": "biases",
    "norm.running_mean": "running means",
    "norm.running_var": "running variances",
}


def inspect(path: Path, checksums: bool = False) -> tuple[dict[str, Any], list[str]]:
    if is_run(path):
        return _inspect_run(path)
    if path.is_file() and path.suffix == ".h5":
        return _inspect_model(path)
    if model_path(path, "best").is_file():  # as `hpcdl import darknet` leaves it
        return _inspect_model(model_path(path, "best"))
    return inspect_dataset(path, checksums)


def inspect_dataset(path: Path, checksums: bool = False) -> tuple[dict[str, Any], list[str]]:
    dataset = Dataset(path)
    dataset.store.check(checksums)
    manifest, schema = dataset.manifest, dataset.schema
    size = sum(shard.bytes for shard in manifest.shards)
    facts = msgspec.to_builtins(manifest) | {"shards": len(manifest.shards), "bytes": size}
    facts |= facts.pop("schema") | {"samples": dataset.samples, "sources": len(manifest.sources)}
    contents = f"{len(dataset):,} {schema.kind}"
    if schema.kind != "samples":
        contents += f", {dataset.rows:,} {'steps' if schema.kind == 'recordings' else 'frames'}"

    lines = [
        f"{path}: {contents} of shape {list(schema.shape)} ({manifest.dtype}), "
        f"{size / 1e6:,.1f} MB in {len(manifest.shards)} shard(s)"
    ]
    if schema.has_classes:
        counts = zip(schema.classes, manifest.class_counts, strict=True)
        classes = some(f"{name} ({count:,})" for name, count in counts)
        lines.append(f"task: {schema.task} into {len(schema.classes)} classes: {classes}")
        lines += similar_spellings("classes", schema.classes)
    elif schema.task == "transcribe":
        lines.append(f"task: transcribe, with the alphabet {''.join(schema.classes)!r}")
    else:
        field = f", in a field of shape {list(schema.target_shape)}" if schema.target_shape else ""
        task = f"task: {schema.task} {some(target_names(schema))}{field}"
        lines.append(task if schema.task else "no labels")
    if manifest.weighted:
        lines.append("each has a weight in the training loss")
    if schema.preprocessing:
        settings = (f"{key} {value}" for key, value in facts["preprocessing"].items() if value)
        lines.append(f"imported with: {', '.join(settings)}")
    for title, names in (("features", schema.features), ("groups", manifest.groups)):
        lines += [f"{len(names)} {title}: {some(names)}"] if names else []
    if tied := _spelt_alike(manifest.groups):
        lines.append(f"Note: splits keep together the groups that are spelt alike: {some(tied)}")
    lines += similar_spellings("categories", [*schema.indicators])
    lines += similar_spellings("labels", schema.targets) if schema.task == "multilabel" else []
    for title, units in ("inputs", schema.units), ("targets", schema.target_units):
        lines += [f"{title} in: {some(unit or '?' for unit in units)}"] if units else []
    report = manifest.import_report
    if read := ", ".join(f"{what} {count:,}" for what, count in report.read.items()):
        lines += [f"read: {read}", f"kept: {contents}"]
        if schema.task == "classify" and (unscored := manifest.rows - sum(manifest.class_counts)):
            lines[-1] += f", of which {unscored:,} are not scored"
    lines += report.lines()
    lines += ["every checksum matches"] if checksums else []
    return facts, list(map(printable, lines))


def _spelt_alike(groups: Sequence[str]) -> list[str]:
    counts = Counter(map(group_key, groups))
    return [name for name in groups if counts[group_key(name)] > 1]


def similar_spellings(kind: str, names: Sequence[str]) -> list[str]:
    keys = [normalize("NFKC", name).casefold().rstrip(".") for name in names]
    counts = Counter(keys)
    alike = [name for name, key in zip(names, keys, strict=True) if counts[key] > 1]
    return [f"Note: these are separate {kind}, though spelt alike: {some(alike)}"] if alike else []


def _inspect_run(path: Path) -> tuple[dict[str, Any], list[str]]:
    facts = read_summary(path) or {"status": "unfinished"}
    models = model_paths(path)
    facts["models"] = [model.name for model in models]
    lines = [f"{path}: {facts['status']}"]
    if "samples" in facts:
        lines[0] += (
            f", {facts['samples']:,} samples in {facts['train_seconds']:.1f} s on "
            f"{facts['workers']} worker(s), {facts['device']}"
        )
    lines += [facts["error"]] if "error" in facts else []
    lines += [printable(f"Warning: {each}") for each in facts.get("warnings", ())]
    lines += [
        f"{split}  {metrics_line(facts[split])}" for split in ("valid", "test") if split in facts
    ]
    if models:
        model_facts, model_lines = _inspect_model(models[0])
        facts |= model_facts
        lines += [f"models: {some(facts['models'])}", "", *model_lines]
    return facts, lines


def _statistics(values: HostArray) -> dict[str, float]:
    with np.errstate(invalid="ignore"):  # a mask may hold infinities
        mean, variance = values.mean(dtype=np.float64), values.var(dtype=np.float64)
    return {"mean": float(mean), "variance": float(variance)}


def _inspect_model(path: Path) -> tuple[dict[str, Any], list[str]]:
    model = load_model(path)
    if model.spec.module:
        return _inspect_module(model, path)
    tensors: list[dict[str, Any]] = [
        {"layer": index, "name": name, **_statistics(values)}
        for index, layer in enumerate(layers_of(model))
        for name, values in layer.values().items()
    ]
    rows = [(f"layer in {path.name}", "tensor", "mean", "variance")]
    for index, name, mean, variance in map(dict.values, tensors):
        title = f"{index} {model.spec.layers[index]['type']}"
        rows.append((title, ROLES.get(name, name), f"{mean:.4g}", f"{variance:.4g}"))
    facts = {"model": path.name, "layers": model.spec.layers, "tensors": tensors}
    return facts, [*architecture_of(model.spec).describe(), "", *aligned(rows, left=2)]


def _inspect_module(model: Model, path: Path) -> tuple[dict[str, Any], list[str]]:
    """Describes a PyTorch model from its file alone, so that it needs no plugin."""
    assert model.spec.module
    tensors: list[dict[str, Any]] = []
    rows: list[Sequence[str]] = [(f"tensor in {path.name}", "shape", "mean", "variance")]
    for name, values in (each for each in model.tensors() if each[1].size):
        statistics = _statistics(values)
        tensors.append({"name": name, "shape": values.shape, **statistics})
        title = printable(name if name in model.layout.tensors else f"{name} (frozen)")
        shape = " x ".join(map(str, values.shape))
        rows.append((title, shape, *(f"{each:.4g}" for each in statistics.values())))
    module = model.spec.module
    origin = f"registered as {module.name!r}" if module.name else "from a script's own loop"
    facts = {"model": path.name, "name": module.name, "options": module.options, "tensors": tensors}
    return facts, [printable(f"a PyTorch model, {origin}"), "", *aligned(rows, left=1)]
