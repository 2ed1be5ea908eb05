"""Whole networks: against a PyTorch twin, and against finite differences."""

import runpy
import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import OptimizerSettings, ScheduleSettings, load_config
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.launch.cores import limit_threads
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import ACTIVATIONS
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.inference import HostInputs
from hpcdl.native.layers import registry
from hpcdl.native.layers.base import Capacity
from hpcdl.native.optimizer import rate_factor
from hpcdl.native.stored import architecture_of
from hpcdl.native.trainer import Trainer
from hpcdl.recipes import recipe_path
from hpcdl.tasks.base import row_weights
from tests.support import ROOT, assert_close, get, put, python, succeeded
from tests.twin import Twin, unpadded

CAPACITY = {"samples": Capacity(6), "recordings": Capacity(3, 5), "utterances": Capacity(3, 27)}


def layer(kind, **options):
    return {"type": kind, **options}


def model_spec(layers, shape, task="classify", kind="samples", classes="abcd", class_weights=()):
    schema = Schema(shape, task, tuple(classes), kind=kind)
    targets = Scaling(np.zeros(4, np.float32), np.ones(4, np.float32))
    return ModelSpec(
        tuple(layers), schema, Scaling.identity(), targets, class_weights, longest_text=3
    )


def mlp(activation="tanh", size=9, **options):
    layers = [
        layer("batchnorm"),
        layer("connected", size=size, batchnorm=True, activation=activation),
        layer("connected", size=7, activation=activation),
        layer("batchnorm", activation=activation),
        layer("connected"),
    ]
    return model_spec(layers, (3, 5), **options)


FUSED = {"batchnorm": True, "activation": "tanh"}
IMAGE_LAYERS = [
    layer("conv2d", filters=3, **FUSED),
    layer("maxpool", size=2),
    layer("conv2d", filters=4, size=2, stride=2, padding=1, activation="tanh"),
    layer("dropout", rate=0.3),
    layer("avgpool"),
    layer("flatten"),
    layer("connected"),
]
SIGNAL_LAYERS = [
    layer("conv1d", filters=3, size=4, stride=2, **FUSED),
    layer("avgpool", size=2, stride=1),
    layer("lstm", size=3, levels=2, bidirectional=True),
    layer("conv1d", filters=3, along="time", activation="tanh"),
    layer("dropout", rate=0.2),
    layer("lstm", size=5),
    layer("connected"),
]
SPEECH_LAYERS = [
    layer("conv1d", filters=4, size=5, stride=2, **FUSED),
    layer("dropout", rate=0.2),
    layer("conv1d", filters=3, size=2, activation="tanh"),
    layer("maxpool", size=2, stride=1),
    layer("lstm", size=3, bidirectional=True),
    layer("connected"),
]
# In fours, which the GPU's fused kernels need, and with pooling that leaves an edge out.
FUSED_LAYERS = [
    layer("conv1d", filters=16, batchnorm=True, activation="leaky"),
    layer("maxpool", size=2),
    layer("conv1d", filters=4, **FUSED),
    layer("lstm", size=4, bidirectional=True),
    layer("connected"),
]
# With no projection, one for more channels and an odd side, one inside another, and a flat one.
RESIDUAL_LAYERS = [
    layer("residual", body=[layer("conv2d", filters=2, **FUSED)]),
    layer(
        "residual",
        activation="tanh",
        body=[
            layer("conv2d", filters=3, **FUSED),
            layer("maxpool", size=2),
            layer("residual", body=[layer("conv2d", filters=2, stride=2, activation="tanh")]),
        ],
    ),
    layer("residual", body=[layer("connected", size=5, activation="tanh"), layer("dropout")]),
    layer("connected"),
]
RESIDUAL_SPEECH_LAYERS = [
    layer("residual", activation="logistic", body=[layer("conv1d", filters=3, stride=2, **FUSED)]),
    layer("residual", body=[layer("lstm", size=2, bidirectional=True)]),
    layer("connected"),
]
MODELS = {
    "residual": model_spec(RESIDUAL_LAYERS, (7, 7, 2)),
    "residual speech": model_spec(RESIDUAL_SPEECH_LAYERS, (3,), "transcribe", "utterances"),
    "fused": model_spec(FUSED_LAYERS, (5, 2), kind="recordings"),
    "mlp": mlp(),
    "regression": mlp(task="regress"),
    "images": model_spec(IMAGE_LAYERS, (7, 6)),
    "recordings": model_spec(
        SIGNAL_LAYERS, (7, 2), kind="recordings", class_weights=(1, 3, 0.5, 1)
    ),
    "recorded targets": model_spec(SIGNAL_LAYERS, (7, 2), "regress", "recordings"),
    "speech": model_spec(SPEECH_LAYERS, (3,), "transcribe", "utterances"),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def random_batch(random, model, capacity=None, full=False):
    """Unless it is `full`, lanes differ in length and may be idle."""
    schema, key = model.schema, int(random.integers(2**31))
    lanes, steps, _ = capacity or CAPACITY[schema.kind]
    lengths, reset, texts = None, None, ()
    if schema.kind == "samples":
        lanes -= 0 if full else int(random.integers(2))
    elif schema.kind == "recordings":
        lengths = random.permutation([steps, *random.integers(steps * full, steps + 1, lanes - 1)])
        reset = random.random(lanes) < 0.3
    else:
        count = lanes if full else random.integers(1, lanes + 1)
        lengths = random.integers(steps if full else 12, steps + 1, lanes) * (
            np.arange(lanes) < count
        )
        texts = [
            "".join(random.choice(schema.classes, random.integers(1, 4))) for _ in range(count)
        ]
        steps = lengths.max()
    x = random.normal(size=(lanes * steps, *schema.shape)).astype(np.float32)
    if schema.task == "regress":
        y = random.normal(size=(len(x), 4))
    else:
        y = random.integers(-(schema.kind == "recordings"), len(schema.classes), len(x))
    return Batch(x, y, lengths, reset, texts, key)


def started(ops, model, settings, capacity=None, precision="float32"):
    trainer = Trainer(model, settings, ops, capacity or CAPACITY[model.schema.kind], 40, precision)
    state = architecture_of(model).initial_state(seed=1)
    ops.copy(trainer.network.state, put(ops, state))
    trainer.network.round_parameters()
    return trainer, state


def train_both(ops, model, settings, batches, capacity=None, prepare=lambda twin: None):
    """Trains hpcdl and the twin from the same weights, and returns each with its losses."""
    trainer, state = started(ops, model, settings, capacity)
    twin = Twin(architecture_of(model), state)
    prepare(twin)
    options = {"weight_decay": settings.weight_decay}
    if settings.name == "sgd":
        options |= {"momentum": settings.momentum, "nesterov": settings.nesterov}
    oracle = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[settings.name]
    oracle, expected = oracle(twin.parameters(), **options), []
    for step, batch in enumerate(batches):
        batch = batch._replace(reset=batch.reset if step else None)
        rate = oracle.param_groups[0]["lr"] = settings.lr * (1 - step / 20)
        trainer.step(batch, rate)
        oracle.zero_grad()
        loss = twin.loss(batch, model.schema, model.class_weights)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), settings.clip_norm or np.inf)
        oracle.step()
        expected.append(loss.item())
    return trainer, np.array(trainer.take_losses()), twin, expected


def assert_same_state(ops, model, trainer, twin):
    state, architecture = get(ops, trainer.network.state), architecture_of(model)
    for name in architecture.tensors:
        assert_close(architecture.layout.view(state, name), twin.state_dict()[name], 1e-4)


@each_model
def test_ten_steps_match_a_pytorch_twin(ops, random, model):
    settings = OptimizerSettings(nesterov=True, weight_decay=0.01, clip_norm=1.0)
    batches = [random_batch(random, model) for _ in range(10)]
    trainer, losses, twin, expected = train_both(ops, model, settings, batches)
    assert_close(losses, expected)
    assert_same_state(ops, model, trainer, twin)

    network, batch = trainer.network, random_batch(random, model)
    inputs = HostInputs(network)
    result = network.forward(network.input_pass(inputs.send(batch), training=False))
    lanes = twin.eval()(batch)
    at_outputs = batch._replace(lengths=None if batch.lengths is None else list(map(len, lanes)))
    ours = unpadded(at_outputs, get(ops, network.outputs)[: result.rows])
    assert_close(torch.cat(ours).numpy(), torch.cat(lanes), 1e-4)


def test_clipping_of_deltas_matches_hooks_on_the_twin(ops, random):
    def clamp_delta(module, inputs, output):
        limit = 0.05 / len(output)
        output.register_hook(lambda delta: delta.clamp(-limit, limit))

    def prepare(twin):
        for module in twin:
            module.register_forward_hook(clamp_delta)

    model, settings = mlp(), OptimizerSettings(lr=1.0, clip_delta=0.05)
    batches = [random_batch(random, model) for _ in range(4)]
    trainer, _, twin, _ = train_both(ops, model, settings, batches, prepare=prepare)
    assert_same_state(ops, model, trainer, twin)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("recipe", "shape", "kind", "capacity"),
    [
        ("sleep", (3000, 1), "recordings", Capacity(3, 4)),
        pytest.param("cifar", (32, 32, 3), "samples", Capacity(16), marks=pytest.mark.slow),
    ],
)
def test_large_recipes_match_their_twins_loss(
    request, random, device, recipe, shape, kind, capacity
):
    if device == "cuda":
        request.getfixturevalue("real_gpu")
    ops = request.getfixturevalue("cuda") if device == "cuda" else host_backend()
    config = load_config(recipe_path(recipe), {})
    model = model_spec(
        config.layers, shape, kind=kind, classes="abcde", class_weights=(1, 1.5, 1, 1, 1)
    )
    batches = [random_batch(random, model, capacity) for _ in range(10)]
    # As in a warm-up. At its peak rate from the first step `cifar` is unstable, in PyTorch too.
    settings = msgspec.structs.replace(config.optimizer, lr=min(config.optimizer.lr, 1e-3))
    _, losses, _, expected = train_both(ops, model, settings, batches, capacity)
    np.testing.assert_allclose(losses, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "model", [*MODELS.values(), *map(mlp, ACTIVATIONS)], ids=[*MODELS, *ACTIVATIONS]
)
def test_gradients_match_finite_differences_in_float64(random, model):
    assert_gradients_match_finite_differences(random, model)


@pytest.mark.parametrize("kind", ["samples", "recordings"])
def test_the_manuals_layers_have_the_right_gradients(random, monkeypatch, kind):
    monkeypatch.setattr(registry, "LAYERS", dict(registry.LAYERS))
    runpy.run_path(str(ROOT / "examples/my_layers.py"))
    own = layer("sine"), layer("residual"), layer("sine")
    layers = [layer("connected", size=4), *own, layer("connected")]
    assert_gradients_match_finite_differences(random, model_spec(layers, (3,), kind=kind))


def assert_gradients_match_finite_differences(random, model):
    trainer, state = started(ReferenceBackend(np.float64), model, OptimizerSettings())
    network, batch = trainer.network, random_batch(random, model)._replace(reset=None)
    network.state[...] = state + random.normal(size=len(state)) / 10
    start = network.parameters.copy()

    def loss(move):
        network.parameters[...] = start + move
        trainer.step(batch, rate=0.0)
        return trainer.take_losses()[0]

    # Each direction moves a few parameters by at least 1, so an error in any of them shows in full.
    places = np.arange(len(start)) // 16
    sizes = random.choice([-1, 1], len(start)) * random.uniform(1, 2, len(start))
    directions = sizes * (places == np.unique(places)[:, None])
    with patch.object(network, "backward", lambda *_: None):  # most of a step's time
        numerical = [(loss(1e-6 * each) - loss(-1e-6 * each)) / 2e-6 for each in directions]
    loss(0.0)
    tolerance = 1e-7 * max(abs(network.gradients).max(), 1e-3)
    np.testing.assert_allclose(directions @ network.gradients, numerical, 0, tolerance, False)


@pytest.mark.parametrize("name", ["recordings", "recorded targets", "speech"])
def test_the_values_of_padding_change_nothing(ops, name):
    def run(filling):
        model, random = MODELS[name], np.random.default_rng(0)
        trainer, _ = started(ops, model, OptimizerSettings())
        batches = [random_batch(random, model) for _ in range(3)]
        assert not all((row_weights(batch) > 0).all() for batch in batches)
        for batch in batches:
            padding = ~(row_weights(batch) > 0)
            batch.x[padding], batch.y[padding] = filling, 2 if batch.y.ndim == 1 and filling else 0
            trainer.step(batch, 0.1)
        network = trainer.network
        return trainer.take_losses(), get(ops, network.gradients), get(ops, network.state)

    for filling in 1e6, np.nan:
        for clean, filled in zip(run(0.0), run(filling), strict=True):
            assert np.array_equal(clean, filled)


@pytest.mark.parametrize("ops", ["generic"], indirect=True)
@pytest.mark.parametrize(
    ("recipe", "name", "shape", "capacity"),
    [
        ("mlp", "mlp", (784,), Capacity(128)),
        ("cnn", "images", (32, 32, 3), Capacity(16)),
        ("speech", "speech", (40,), Capacity(16, 100)),
    ],
)
def test_a_step_allocates_no_array(ops, random, recipe, name, shape, capacity):
    config, model = load_config(recipe_path(recipe), {}), MODELS[name]
    schema = Schema(shape, model.schema.task, model.schema.classes, kind=model.schema.kind)
    model = replace(model, layers=config.layers, schema=schema)
    trainer, _ = started(ops, model, config.optimizer, capacity)
    first, *others = [random_batch(random, model, capacity) for _ in range(4)]
    trainer.step(first, 0.01)
    tracemalloc.start()
    for batch in others:
        trainer.step(batch, 0.01)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32_000  # Python's own small objects; a hidden layer's output is over 60,000


@pytest.mark.parametrize("ops", ["avx2"], indirect=True)
@pytest.mark.parametrize(
    ("recipe", "name", "shape", "capacity"),
    [
        ("mlp", "mlp", (784,), Capacity(100)),
        ("cnn", "images", (32, 32, 3), Capacity(5)),
        ("speech", "speech", (40,), Capacity(5, 100)),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(ops, recipe, name, shape, capacity):
    config, model = load_config(recipe_path(recipe), {}), MODELS[name]
    model = replace(
        model, layers=config.layers, schema=msgspec.structs.replace(model.schema, shape=shape)
    )

    def state(threads):
        trainer, _ = started(ops, model, config.optimizer, capacity)
        with limit_threads(threads):
            trainer.step(random_batch(np.random.default_rng(0), model, capacity), 0.01)
        return trainer.network.state

    assert np.array_equal(state(1), state(2)) and np.array_equal(state(1), state(3))


def test_threads_are_not_bound_and_a_forked_child_does_not_wait_for_them():
    code = """
        import os
        import numpy as np
        cores = os.sched_getaffinity(0)
        from hpcdl.native.backends import host_backend
        ops, x = host_backend(), np.ones(1 << 20, np.float32)
        ops.clamp(x, 0.5)
        assert os.sched_getaffinity(0) == cores and os.environ["OMP_PROC_BIND"] == "true"
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            ops.clamp(x, 0.25)
    """
    env = {"OMP_NUM_THREADS": "2", "OMP_PROC_BIND": "true"}
    assert succeeded(python(code, env=env, timeout=60)) == "0\n"


@pytest.mark.parametrize("name", ["images", "recordings", "speech"])
def test_the_flops_are_those_of_the_products_that_a_step_makes(random, name):
    model, ops, counted = MODELS[name], ReferenceBackend(), []
    lanes, steps, _ = CAPACITY[model.schema.kind]

    def count(op, products):
        setattr(ops, op, lambda *given, **options: counted.append(2 * products(*given)))

    count("matmul", lambda a, b, out: a.size * out.shape[1])
    count("conv_forward", lambda x, weight, y, *_: len(y) * weight.size)
    count("conv_backward", lambda x, w, dy, _, dx, *__: len(dy) * w.size * (1 + (dx is not None)))
    count("lstm_forward", lambda lstm, y, *_: len(y) * lstm.weight.size)
    count("lstm_backward", lambda lstm, dy, *_: len(dy) * lstm.weight.size)
    started(ops, model, OptimizerSettings())[0].step(random_batch(random, model, full=True), 0.0)
    assert lanes * architecture_of(model).chain.training_flops(steps, False) == sum(counted)


def test_each_schedule_gives_its_rates():
    def factors(*points, **settings):
        return [rate_factor(ScheduleSettings(**settings), point) for point in points]

    assert factors(0.05, 0.1, 0.99, kind="constant", warmup=0.1) == [0.5, 1, 1]
    assert factors(0, 0.49, 0.5, 0.8, kind="step", warmup=0.0) == pytest.approx([1, 1, 0.1, 0.01])
    assert factors(0.1, 0.2, 0.6, 1, kind="cosine", warmup=0.2) == pytest.approx([0.5, 1, 0.5, 0])
