"""Users' PyTorch models, losses and metrics, by the names that a config gives them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hpcdl.torch.definition import ModuleDefinition
from hpcdl.torch.objectives import BUILT_IN_LOSSES, BUILT_IN_METRICS, LOSSES, METRICS
from hpcdl.training.definitions import MODELS

F = TypeVar("F", bound=Callable[..., Any])


def register_model(name: str) -> Callable[[F], F]:
    """Registers a function that builds a PyTorch module, so that a config can name it.

    Args:
        name: The value of `model.name` that selects it.

    Returns:
        A decorator for `function(schema, **options)`.

    Raises:
        TypeError: If the decorator is used without a name.
    """
    return _registering(
        name, (), lambda make: MODELS.update({name: partial(ModuleDefinition, make)})
    )


def register_loss(name: str) -> Callable[[F], F]:
    """Registers a loss for PyTorch models.

    Args:
        name: The value of `loss.name` that selects it.

    Returns:
        A decorator for `function(outputs, targets, **options)`, or for a function that takes the
        schema and returns such a loss.

    Raises:
        TypeError: If the decorator is used without a name.
        ValueError: If the name is built in.
    """
    return _registering(name, BUILT_IN_LOSSES, lambda function: LOSSES.update({name: function}))


def register_metric(name: str) -> Callable[[F], F]:
    """Registers a metric, by which PyTorch models are then also scored.

    Args:
        name: Its name in the scores.

    Returns:
        A decorator for `function(outputs, targets)`, which returns a value for each sample or one
        for the batch, or for a function that takes the schema and returns such a metric.

    Raises:
        TypeError: If the decorator is used without a name.
        ValueError: If the name is built in.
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
