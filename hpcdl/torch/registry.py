"""Users' PyTorch models, losses and metrics, by the names that a config gives them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hpcdl.torch.definition import ModuleDefinition
from hpcdl.torch.objectives import BUILT_IN_LOSSES, BUILT_IN_METRICS, LOSSES, METRICS
from hpcdl.training.definitions import MODELS

F = TypeVar("F", bound=Callable[..., Any])


def register_model(name: str) -> Callable[[F], F]:
    """Decorates `function(schema, **options)`, which makes the module of `model.name = name`."""
    return _registering(
        name, (), lambda make: MODELS.update({name: partial(ModuleDefinition, make)})
    )


def register_loss(name: str) -> Callable[[F], F]:
    """Decorates `function(outputs, targets, **options)`, for `loss.name = name`.

    Like a model's, the function may instead take the schema, and make the loss.
    """
    return _registering(name, BUILT_IN_LOSSES, lambda function: LOSSES.update({name: function}))


def register_metric(name: str) -> Callable[[F], F]:
    """Decorates `function(outputs, targets)`, with which PyTorch models are then also scored.

    It gives a value for each sample, or one for them all. It too may instead take the schema.
    """
    return _registering(name, BUILT_IN_METRICS, lambda function: METRICS.update({name: function}))


def _registering(name: str, taken: tuple[str, ...], add: Callable[[Any], None]) -> Callable[[F], F]:
    if not isinstance(name, str):
        raise TypeError('give the decorator a name, as in @hpcdl.register_model("unet")')
    if name in taken:
        raise ValueError(f"{name!r} is built in")

    def register(function: F) -> F:
        add(function)
        return function

    return register
