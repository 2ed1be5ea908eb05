"""The objects beside optimisers and schedulers whose state a script's training depends on."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.swa_utils import AveragedModel

from hpcdl.errors import UserError


def is_stateful(candidate: Any) -> bool:
    return all(
        callable(getattr(candidate, name, None)) for name in ("state_dict", "load_state_dict")
    )


class Found:
    """The `GradScaler`s and averaged models among some objects, by the names of their variables."""

    def __init__(self, objects: Iterable[tuple[str, Any]], model: nn.Module) -> None:
        inside = {*map(id, model.modules())}
        self.by_name = {
            name: each
            for name, each in objects
            if (issubclass(type(each), AveragedModel) and id(each) not in inside)
            or (issubclass(type(each), GradScaler) and each.is_enabled())
        }
        # An average that this run never updates is another run's, and is left alone.
        self._idle = {k: int(v.n_averaged) for k, v in self.averages.items()}

    @property
    def averages(self) -> dict[str, AveragedModel]:
        return {k: v for k, v in self.by_name.items() if isinstance(v, AveragedModel)}

    def tree(self) -> dict[str, Any]:
        idle = {k for k, count in self._idle.items() if self.by_name[k].n_averaged == count}
        return {name: each.state_dict() for name, each in self.by_name.items() if name not in idle}

    def restore(self, tree: Mapping[str, Any]) -> None:
        """One whose variable has been renamed is known if there is no other of its kind."""
        for name, state in tree.items():
            is_average = "n_averaged" in state
            free = [k for k in self.by_name if k not in tree and (k in self.averages) == is_average]
            if name in self.by_name or len(free) == 1:
                own = name if name in self.by_name else free[0]
                self.by_name[own].load_state_dict(state)
                self._idle.pop(own, None)
            elif is_average:
                raise UserError(
                    f"the run has saved the averaged model `{name}`, which the script no longer "
                    "has. Make it before the loop, under that name."
                )
