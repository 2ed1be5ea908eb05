"""`hpcdl import darknet`: converts a Darknet network to a config and a model file."""

from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.model import ModelSpec, save_model
from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import Config, SettingError, to_toml
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema, read_manifest
from hpcdl.data.preprocessing import ImageSettings
from hpcdl.data.scaling import Scaling
from hpcdl.errors import UserError
from hpcdl.export.darknet.cfg import DIVISOR, Section, read_lines, read_sections
from hpcdl.export.darknet.sections import image_of, input_shape, layer_tables
from hpcdl.export.darknet.weights import read_weights
from hpcdl.files import refuse_occupied, written_whole
from hpcdl.monitor.records import CONFIG
from hpcdl.native.stored import architecture_of

MOST_OUTPUTS = 1 << 20


def import_darknet(
    cfg: Path,
    weights: Path | None,
    out: Path,
    names: Path | None = None,
    like: Path | None = None,
    divisor: float | None = None,
    partial: bool = False,
) -> list[str]:
    """Writes the folder `out`. Returns lines that say what was read and what was assumed."""
    refuse_occupied(out)
    if not names and cfg.name and (beside := cfg.with_suffix(".names")).is_file():
        names = beside
    spec = read_model_spec(cfg, names, like, divisor)
    lines, model = architecture_of(spec).describe(), None
    if weights:
        model, held = read_weights(weights, spec, partial)
        lines.append(f"Inputs are divided by {spec.input_scaling.deviation[0]:g}.")
        if spec.schema.task == "classify":
            lines.append(f"Classes are {f'from {names or like}' if names or like else 'numbers'}.")
        if held < len(spec.layers):
            lines.append(f"The layers after {held - 1} start from random weights.")
    with written_whole(out) as draft:
        draft.mkdir()
        (draft / CONFIG).write_text(to_toml(_config(spec)), encoding="utf-8")
        if model:
            save_model(model, model_path(draft, "best"))
    return lines


def read_model_spec(
    cfg: Path, names: Path | None = None, like: Path | None = None, divisor: float | None = None
) -> ModelSpec:
    net, *sections = read_sections(cfg)
    if all(section.name in ("softmax", "cost") for section in sections):
        raise net.refusal("has no layers after it.")
    shape = input_shape(net)
    is_image = len(shape) == 2 or shape[2:] == (3,)
    divisor = divisor or net.number(DIVISOR, 255.0 if is_image else 1.0)
    image_settings = ImageSettings(shape[0], shape[1], len(shape) == 2) if is_image else None
    schema = Schema(shape, None, preprocessing=image_settings if divisor == 255 else None)
    if like:
        schema = _schema_of(like, net, schema)
    tables, outputs = layer_tables(sections, schema.shape)
    if outputs > MOST_OUTPUTS:
        raise sections[-1].refusal(f"has {outputs:,} outputs, over the limit of {MOST_OUTPUTS:,}.")
    has_softmax = any(section.name == "softmax" for section in sections)
    data, schema = schema, _labelled(schema, outputs, names, has_softmax)
    if like and names and data.task == "classify":
        with Dataset(like) as dataset:
            dataset.conformed(schema)  # raises if the names miss one of its classes
    if (count := len(schema.classes or schema.targets)) != outputs:
        raise UserError(f"{names or like} names {count:,} outputs, but {cfg} has {outputs:,}.")
    spec = ModelSpec(
        tuple(tables),
        schema,
        Scaling(np.zeros(1, np.float32), np.full(1, divisor, np.float32)),
        Scaling(np.zeros(outputs, np.float32), np.ones(outputs, np.float32)),
    )
    try:
        architecture_of(spec)
    except SettingError as error:
        raise error.located(cfg, {}) from error
    return spec


def _schema_of(dataset: Path, net: Section, ours: Schema) -> Schema:
    schema = read_manifest(dataset).schema
    if (
        schema.kind != "samples"
        or schema.shape[3:]
        or image_of(schema.shape) != image_of(ours.shape)
    ):
        raise net.refusal(
            f"takes samples of shape {list(ours.shape)}, but {dataset} holds {schema.kind} of "
            f"shape {list(schema.shape)}."
        )
    return schema


def _labelled(schema: Schema, outputs: int, names: Path | None, has_softmax: bool) -> Schema:
    if names:
        classes = _class_names(names)
        kind = schema.label_type if {*classes} == {*schema.classes} else "str"
        return changed(
            schema,
            task="classify",
            classes=classes,
            targets=(),
            target_units=(),
            label_type=kind,
            target_shape=(),
        )
    if schema.task:
        return schema
    numbers = tuple(map(str, range(outputs)))
    if has_softmax:
        return changed(schema, task="classify", classes=numbers)
    return changed(schema, task="regress", targets=numbers)


def _class_names(path: Path) -> tuple[str, ...]:
    """Reads a .names file. A repeated name, such as ImageNet's "crane", gets a number."""
    counts: Counter[str] = Counter()
    names = []
    for name in filter(None, map(str.strip, read_lines(path))):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return tuple(names)


def _config(spec: ModelSpec) -> Config:
    """Leaves out the last connected layer's size, so that the config fits other classes too."""
    *body, last = spec.layers
    return Config(layers=(*body, last | {"size": None} if last["type"] == "connected" else last))
