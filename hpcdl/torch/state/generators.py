"""The generators of random numbers that a script draws from: Python's, NumPy's and PyTorch's."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from xxhash import xxh32_intdigest

from hpcdl.torch.reach import reachable
from hpcdl.torch.trees import to_bytes

GLOBAL = {"python": random, "numpy": np.random, "cpu": torch.default_generator}
_KINDS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator


class Generators:
    def __init__(self, by_name: Mapping[str, Any] = GLOBAL) -> None:
        self._by_name = by_name

    @classmethod
    def of(cls, roots: Mapping[str, Any]) -> "Generators":
        """The global ones, and any that these objects hold."""
        found = ((name, each) for name, each in reachable(roots) if issubclass(type(each), _KINDS))
        stateless = random.SystemRandom
        own = {k: v for k, v in found if v is not GLOBAL["cpu"] and not isinstance(v, stateless)}
        return cls(GLOBAL | own)

    def states(self) -> dict[str, Any]:
        return {name: _state(each) for name, each in self._by_name.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._by_name.keys() & states.keys():
            each, state = self._by_name[name], states[name]
            if isinstance(each, np.random.Generator):
                each.bit_generator.state = state
            else:
                (getattr(each, "set_state", None) or each.setstate)(state)

    def seed(self, seed: int) -> None:
        """Two of one kind would draw the same numbers, so only the global ones get it as it is."""
        for name, each in self._by_name.items():
            _seed(each, seed if name in GLOBAL else xxh32_intdigest(name.encode(), seed))

    def branch(self, *key: object) -> None:
        """Gives each a new seed that follows from the key and from its state."""
        for name, each in self._by_name.items():
            _seed(each, xxh32_intdigest(to_bytes([name, ascii(key), _state(each)])))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """After the block they are as they were before it."""
        states = self.states()
        try:
            yield
        finally:
            self.restore(states)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return (getattr(generator, "get_state", None) or generator.getstate)()


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(seed)
