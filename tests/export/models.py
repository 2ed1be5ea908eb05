"""Models to export, in which no weight, statistic or scaling is trivial."""

from dataclasses import replace

import numpy as np

from hpcdl.checkpoint.model import Model, ModelSpec, save_model
from hpcdl.config import load_config
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.native.stored import architecture_of, layers_of
from hpcdl.recipes import recipe_path

CLASSES = ("wake", "é <b>", "c", "d")


def layer(kind, **options):
    return {"type": kind, **options}


def recipe(name):
    return load_config(recipe_path(name), {}).layers


def made_up(layers, shape, task="classify", kind="samples", normalise="channel", clip=0.0, **more):
    random = np.random.default_rng(1)

    def scaling(shape):
        mean, deviation = random.normal(40, 2, shape), random.uniform(3, 6, shape)
        return Scaling(mean.astype(np.float32), deviation.astype(np.float32))

    inputs = replace(Scaling.identity(), per_sequence=normalise == "recording")
    if kept := {"feature": shape, "channel": shape[-1:], "global": (1,)}.get(normalise):
        inputs = scaling(kept)
    names = {"classify": {"classes": CLASSES}, "regress": {"targets": ("u", "v")}}
    schema = Schema(shape, task, kind=kind, **names.get(task, {"classes": tuple(" abé")}), **more)
    spec = ModelSpec(tuple(layers), schema, replace(inputs, clip=clip), scaling((2,)), window=5)
    architecture = architecture_of(spec)
    model = Model(spec, architecture.layout, architecture.initial_state(seed=1), 1.0, 2**33 + 5)
    for each in layers_of(model):
        for name, values in each.values().items():
            if name.endswith("running_var"):  # some small enough for a wrong epsilon to show
                values[...] = np.exp(random.uniform(-7, 1, values.shape))
                each.tensors[name.replace("running_var", "weight")].value[...] = np.sqrt(
                    values
                ) * random.normal(0, 1.5, values.shape)
            elif name.endswith(("running_mean", "norm.bias")):
                values[...] = random.normal(0, 0.5, values.shape)
    return model


def inputs_for(model, *counts):
    shape = (*counts, *model.spec.schema.shape)
    return np.random.default_rng(2).normal(40, 8, shape).astype(np.float32)


def saved(model, folder):
    save_model(model, folder / "best.h5")
    return folder / "best.h5"


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def assert_agree(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, equal_nan=False)
