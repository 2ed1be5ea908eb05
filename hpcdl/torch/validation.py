"""A script's `validate`: on all that it likes, or batch by batch on a share of a dataset."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, default_collate

from hpcdl.config import ValidationSettings
from hpcdl.engine.job import Part
from hpcdl.engine.protocol.messages import Sums
from hpcdl.engine.protocol.scoring import Total
from hpcdl.errors import UserError, some
from hpcdl.tasks.directions import mode_of
from hpcdl.torch.data.loader import Reader
from hpcdl.torch.data.probes import batch_length
from hpcdl.torch.data.sources import Data, is_indexed
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.splitting import dealt
from hpcdl.torch.state.generators import Generators

MOST_PIECES = 64


class Validation:
    """`valid` is batched as the training data is, unless it is a `DataLoader`."""

    def __init__(self, validate: Callable[..., Mapping[str, Any]], valid: Any, data: Data) -> None:
        self._validate, self._loader = validate, valid
        if valid is not None and not isinstance(valid, DataLoader):
            self._loader = DataLoader(valid, data.batch_size, collate_fn=data.collate_fn)
        self._batches: list[Any] = []  # their indices, if the workers can share them
        loader = self._loader
        if loader is not None and is_indexed(loader.dataset) and loader.batch_sampler is not None:
            with (generators := Generators.of({"loader": loader})).borrowed():
                generators.seed(0)
                self._batches = [list(each) for each in loader.batch_sampler]
            if not self._batches:
                raise UserError("`valid` is empty.")

    @property
    def is_shared(self) -> bool:
        return bool(self._batches)

    def part(self) -> tuple[Part, int]:
        """Whose items are batches, and how many of those make a lease."""
        batches = len(self._batches) or 1
        ranks = own_group().size
        return Part(sum(map(len, self._batches)), batches), -(
            -batches // (MOST_PIECES * ranks)
        ) * ranks

    def sums(self, model: nn.Module, start: int, stop: int, settings: ValidationSettings) -> Sums:
        """Each batch's metrics weigh as much as it has samples."""
        total = Total()
        for arguments, count in self._arguments(start, stop):
            metrics = _as_metrics(self._validate(model, *arguments))
            total.add(0, {name: (value * count, count) for name, value in metrics.items()})
        if (wanted := settings.metric or next(iter(total.sums), "")) not in total.sums:
            raise UserError(
                f"validation.metric is {wanted!r}, but validate gave: {some(total.sums)}."
            )
        if not mode_of(wanted, settings.mode):
            raise UserError(
                f"hpcdl cannot know whether a higher {wanted!r} is better. Set validation.mode to "
                '"min" or "max" in `overrides`, and run the script again.'
            )
        return total.sums

    def _arguments(self, start: int, stop: int) -> Iterator[tuple[list[Any], int]]:
        if self._loader is None:
            yield [], 1
        elif self._batches:
            reader = Reader(self._loader.dataset, self._loader.collate_fn or default_collate)
            for indices, counts in dealt(self._batches[start:stop]):
                yield reader.read([indices]), len(indices) if counts else 0
        else:
            yield from (([batch], batch_length(batch)) for batch in self._loader)


def _as_metrics(result: Any) -> dict[str, float]:
    try:
        if metrics := {str(name): float(value) for name, value in result.items()}:
            return metrics
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    raise UserError(
        f"validate must return numbers by name, as {{'accuracy': 0.9}}, but gave {result!r:.200}."
    )
