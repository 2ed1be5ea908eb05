"""The residual block's config. Its arithmetic is in test_network.py."""

import tomllib
from unittest.mock import patch

import pytest

import hpcdl
from hpcdl.config import SettingError, load_config, to_toml
from hpcdl.native.architecture import Architecture
from hpcdl.native.layers.registry import LAYERS
from hpcdl.native.layers.simple import Flatten
from tests.native.test_network import RESIDUAL_LAYERS, layer


def network(*body, shape=(9, 9, 2), kind="samples"):
    return Architecture([layer("residual", body=list(body)), layer("connected")], shape, 3, kind)


@pytest.mark.parametrize(
    ("body", "projection"),
    [
        ([layer("conv2d", filters=2)], None),
        ([layer("conv2d", filters=4)], (4, 1, 1, 2)),
        ([layer("conv2d", filters=2, stride=2)], (2, 1, 1, 2)),
        ([layer("maxpool", size=2)], (2, 2, 2, 2)),
        ([layer("conv2d", filters=2, padding=0)], (2, 3, 3, 2)),
        ([layer("flatten")], (162, 162)),
    ],
)
def test_the_projection_is_the_smallest_that_gives_the_bodys_shape(body, projection):
    weight = network(*body).tensors.get("0.projection.0.weight")
    assert (weight and weight.shape) == projection


def nested(depth):
    return layer("residual", body=[nested(depth - 1)]) if depth else layer("dropout")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "layers.0.body is missing.*--plugin"),
        ([3], "layers.0.body must be a list, each item a table"),
        ([layer("conv2d")], "layers.0.body.0.filters is missing"),
        ([layer("conv2d", filters=2, padding=3)], r"layers.0 has a body that gives \[13, 13, 2\]"),
        ([nested(20)], "nested over the limit"),
        ([layer("dropout")] * 1000, "over the limit of 1,000"),
    ],
)
def test_a_body_that_cannot_work_is_named(body, message):
    with pytest.raises(SettingError, match=message):
        network(*body)


def test_the_stored_config_has_the_same_blocks():
    tables = Architecture(RESIDUAL_LAYERS, (7, 7, 2), 3).tables()
    stored = load_config(tomllib.loads(to_toml(load_config({"layers": tables}, {}))), {})
    assert Architecture(stored.layers, (7, 7, 2), 3).tables() == tables
    assert tables[1]["body"][2]["body"][0]["size"] == 3  # a default


def test_a_users_layer_of_that_name_wins():
    with patch.dict(LAYERS):
        hpcdl.register_layer("residual")(Flatten)
        ours = Architecture([layer("residual"), layer("connected")], (2, 2), 3)
    assert type(ours.layers[0]) is Flatten
