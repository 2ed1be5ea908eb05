"""A module's tensors: which of them are exchanged, and how each lies in the flat state.

The module keeps its own memory, so its types, strides and ties stay as its author made them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import numpy as np
import torch
from msgspec.structs import replace as changed
from torch import Tensor, nn
from xxhash import xxh3_64

from hpcdl.checkpoint.fingerprint import FROZEN, Fingerprint
from hpcdl.checkpoint.model import Model, ModuleSpec, NamedArrays
from hpcdl.errors import UserError, some
from hpcdl.native.backends.base import HostArray, Shape
from hpcdl.state import StateLayout
from hpcdl.text import aligned, printable
from hpcdl.torch.groups.group import is_started
from hpcdl.torch.groups.sharding import is_by_rows, is_dtensor, local, take_whole_tensors, whole
from hpcdl.torch.state_dicts import OTHER_STATE, StateDictView, memory_of
from hpcdl.torch.trees import as_array, dtype_name, real, storable

Views: TypeAlias = Mapping[str, Tensor]  # of a flat state, by name

AVERAGED = "running_mean", "running_var"
MOST_ROWS = 20  # in the table of its parts
PIECE = 1 << 22  # values of a frozen tensor that are on the host at a time


class ModuleTensors:
    """Parameters that need gradients feel the elastic, and frozen ones are left out.

    A norm's running statistics are averaged. Other buffers are copied from one worker, as under
    DDP, since the mean of unit vectors or of queues is neither.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module = _without_ddp(module)
        self.sharded_modules = [each for each in module.modules() if _is_fsdp(each)]
        self.reshard()
        if self.sharded_modules:
            take_whole_tensors(module)
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self.aliases: dict[str, str] = {}
        self._dtypes: dict[str, str] = {}
        self.frozen_names: list[str] = []
        self._sharded: dict[str, Tensor] = {}  # FSDP swaps them for whole ones while a module runs
        self._released: dict[str, tuple[Shape, Shape]] = {}
        parameters, statistics, exact, seen = {}, {}, {}, dict[object, str]()
        for name, owner, attribute in _places(module):
            tensor = getattr(owner, attribute)
            _check(name, tensor)
            self._dtypes[name] = dtype_name(tensor)
            if (first := seen.setdefault(memory_of(tensor), name)) != name:
                _check_tie(name, tensor, first, self[first])
                self.aliases[name] = first
                continue
            self._places[name] = owner, attribute
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self.frozen_names.append(name)
            elif isinstance(tensor, nn.Parameter):
                parameters[name] = tuple(real(tensor).shape)
            elif attribute in AVERAGED and tensor.is_floating_point():
                statistics[name] = tuple(real(tensor).shape)
            else:
                exact[name] = tuple(real(tensor).shape), dtype_name(storable(tensor))
        if not parameters:
            raise UserError("the model has no parameter that requires a gradient.")
        self.parameter_names = list(parameters)
        self._held = {name: self[name] for name in self._places}
        self._sharded = {name: each for name, each in self._held.items() if is_dtensor(each)}
        self._shapes = {name: each.shape for name, each in self._held.items()}
        self._own = StateDictView(module, self._held, self.aliases, self.frozen_names)
        if self._own.words:
            exact[OTHER_STATE] = (self._own.words,), "int16"
        self.layout = self.whole_layout = StateLayout.of(parameters, statistics, exact)
        self._held = {name: self[name] for name in (*parameters, *self.frozen_names)}

    def __getitem__(self, name: str) -> Tensor:
        """Looked up anew, since a module may assign another tensor to a buffer."""
        tensor: Tensor = getattr(*self._places[name])
        return self._sharded.get(name, tensor)

    @property
    def device(self) -> torch.device:
        """A GPU, if any of the parameters is on one."""
        devices = [self[name].device for name in self.parameter_names]
        return next((each for each in devices if each.type == "cuda"), devices[0])

    def spec(self, like: ModuleSpec) -> ModuleSpec:
        usual = {k: (self.aliases.get(k, k), dtype) for k, dtype in self._dtypes.items()}
        exported = None if self._own.keys == usual else self._own.keys
        own = {"dtypes": self._dtypes, "aliases": self.aliases, "exported": exported}
        return changed(like, **own, adapter=self._own.adapter(), config=self._own.config())

    def check_structure(self) -> None:
        """Raises a UserError if a tensor has been added or removed, or a parameter replaced."""
        self.reshard()
        now = {name: getattr(owner, attribute) for name, owner, attribute in _places(self.module)}
        replaced = (k for k, held in self._held.items() if k in now and now[k] is not held)
        for names, what in (
            (sorted(self._dtypes.keys() - now.keys()), "been removed"),
            (sorted(now.keys() - self._dtypes.keys()), "been added"),
            ([*replaced], "been replaced"),
        ):
            if names:
                raise UserError(
                    f"the model's {some(names, 4)} has {what} since the run began, and so cannot "
                    "be exchanged. Change the model before `elastic`, or between two runs, or "
                    "change the values in place."
                )

    def reshard(self) -> None:
        """Has FSDP drop the whole parameters that it may have kept since a forward pass."""
        for module in self.sharded_modules:
            module.reshard()  # type: ignore[operator]

    def complete(self) -> None:
        """Call it once the tensors have been changed."""
        self.reshard()

    def views(self, flat: Tensor) -> Views:
        return {name: self.layout.view(flat, name) for name in self.layout.tensors}

    def parameters(self) -> list[Tensor]:
        """In the order of `parameter_names`, as real tensors that may be changed in place."""
        return [real(self._exchanged(name, self[name])) for name in self.parameter_names]

    def gather(self, views: Views, names: Iterable[str] | None = None) -> None:
        """Copies the module's tensors into a flat state."""
        for name in views if names is None else names:
            tensor = self._own.packed() if name == OTHER_STATE else self._unchanged(name)
            view = views[name]
            if name in self.layout.exact:
                bits = storable(tensor).contiguous().reshape(-1).view(self._bits(name))
                view.copy_(bits.reshape(view.shape))
            else:
                view.copy_(real(tensor))

    def scatter(self, views: Views, names: Iterable[str] | None = None) -> None:
        """The opposite of `gather`."""
        for name in views if names is None else names:
            if name == OTHER_STATE:
                self._own.load(views[name].to("cpu", torch.int16).numpy())
                continue
            tensor, view = real(self._unchanged(name)), views[name]
            if name in self.layout.exact:
                bits = view.to(self._bits(name)).reshape(-1)
                view = bits.view(getattr(torch, self.layout.exact[name])).reshape(tensor.shape)
            elif tensor.dtype == torch.float64:  # what has not moved keeps its precision
                view = view.to(tensor.device)
                view = torch.where(tensor.float() == view, tensor, view)
            tensor.copy_(view)

    def state(self) -> HostArray:
        state = np.zeros(self.layout.size, np.float32)
        self.gather(self.views(torch.from_numpy(state)))
        return state

    def state_of(self, model: Model) -> HostArray:
        return model.state_as(self.layout)

    def load(self, state: HostArray) -> None:
        for name, (shape, strides) in self._released.items():
            self[name].data = self[name].new_empty_strided(shape, strides)
        self._released.clear()
        self.scatter(self.views(torch.from_numpy(state)))
        self.complete()

    def release(self) -> None:
        """Frees the parameters' memory, until the next `load`."""
        for name in (name for name in self.parameter_names if name not in self._sharded):
            self._released[name] = self[name].shape, self[name].stride()
            self[name].data = self[name].new_empty(0)

    def frozen(self) -> NamedArrays:
        return ((name, as_array(whole(self[name]))) for name in self.frozen_names)

    def assign(self, arrays: NamedArrays) -> set[str]:
        """Takes those that have a name and shape of the module's, and returns their names."""
        taken = set()
        for stored_name, values in arrays:
            name = self.aliases.get(stored_name, stored_name)
            if name in self._places and real(self[name]).shape == values.shape:
                real(self[name].detach()).copy_(torch.from_numpy(values))
                taken.add(name)
            elif name == OTHER_STATE and self._own.words:
                self._own.load(values)
        return taken

    def fingerprint(self, has_frozen: bool = True) -> Fingerprint:
        """The other tensors' values come from rank 0, and so need not agree."""
        frozen = set(self.frozen_names)
        facts: Fingerprint = {
            f"the model's {name}": f"frozen {list(shape)}" if name in frozen else str(list(shape))
            for name, shape in self._shapes.items()
        }
        facts |= {f"the model's {name}": f"tied to {to}" for name, to in self.aliases.items()}
        for name in self.frozen_names:
            facts[FROZEN + name] = checksum(self[name]) if has_frozen else None
        return facts

    def describe(self) -> list[str]:
        """A table of its parts, as deep as fits."""
        names, frozen = [*self.parameter_names, *self.frozen_names], set(self.frozen_names)
        parts: dict[str, list[int]] = {}
        for depth in range(1, max(name.count(".") for name in names) + 2):
            deeper: dict[str, list[int]] = {}
            for name in filter({*names}.__contains__, self._places):
                part = ".".join(name.split(".")[:-1][:depth]) or name
                deeper.setdefault(part, [0, 0])[name in frozen] += self._shapes[name].numel()
            if len(deeper) > MOST_ROWS:
                break
            parts = deeper
        counts = [self._shapes[name].numel() for name in names]
        trained = sum(counts[: len(self.parameter_names)])
        rows = [*parts.items(), ("total", [trained, sum(counts) - trained])]
        title = type(getattr(self.module, "_orig_mod", self.module)).__name__
        cells = [[title, "parameters", "frozen"]]
        cells += [[printable(part), *(f"{each:,}" for each in pair)] for part, pair in rows]
        return aligned([row[: 2 + bool(frozen)] for row in cells], left=1)

    def _unchanged(self, name: str) -> Tensor:
        tensor: Tensor | None = self._sharded.get(name, getattr(*self._places[name], None))
        if tensor is None or tensor.shape != self._shapes[name]:
            self.check_structure()
            raise UserError(
                f"the model's {name} no longer has the shape {list(self._shapes[name])}, and so "
                "cannot be exchanged. If it is a cache, register it with persistent=False."
            )
        return self._exchanged(name, tensor)

    def _exchanged(self, name: str, tensor: Tensor) -> Tensor:
        """The part of it that this rank has in its flat state."""
        return local(tensor)

    def _bits(self, name: str) -> torch.dtype:
        return torch.int8 if np.dtype(self.layout.exact[name]).itemsize == 1 else torch.int16


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In eval mode and without gradients. Each submodule then gets its own mode back."""
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, mode in modes:  # parents come first, and mostly see to their children
            if each.training != mode:
                each.train(mode)


def watch_gradient(parameter: Tensor, hook: Callable[[Tensor], None], cleanup: ExitStack) -> None:
    """Also if it is frozen for now."""
    is_wanted, parameter.requires_grad = parameter.requires_grad, True
    cleanup.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
    parameter.requires_grad = is_wanted


def checksum(tensor: Tensor) -> int:
    """A hash of the values. It does no arithmetic on them, so it is the same on any device."""
    digest = xxh3_64()
    for piece in whole(tensor).detach().reshape(-1).split(PIECE):
        digest.update(np.ascontiguousarray(as_array(piece)).data)
    return digest.intdigest()


def sums(tensor: Tensor) -> list[float]:
    """Two numbers that tell tensors apart, taken on the CPU since a GPU sums in another order."""
    values = real(tensor.detach().cpu()).float()
    if not (results := torch.stack([values.sum(), values.norm()])).isfinite().all():
        return sums(values.nan_to_num(0, 0, 0).clamp(-1e9, 1e9))
    return results.tolist()


def is_ddp(module: nn.Module) -> bool:
    return "DistributedDataParallel" in type(module).__name__


def _is_fsdp(module: nn.Module) -> bool:
    return type(module).__name__.startswith("FSDP")


def _without_ddp(module: nn.Module) -> nn.Module:
    """So that the tensors' names are those of the plain module."""
    wrapper = getattr(module, "_orig_mod", module)
    return wrapper.get_submodule("module") if is_ddp(wrapper) and is_started() else module


def _places(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each tensor of the state dict, under the name that it has without `torch.compile`."""
    for path, owner in module.named_modules(remove_duplicate=False):
        parts = [part for part in path.split(".") if part not in ("", "_orig_mod")]
        kind = type(owner).__name__
        if "FullySharded" in kind or ((is_ddp(owner) or _is_fsdp(owner)) and not is_started()):
            title = ".".join(["the model", *parts]).replace(".", "'s ", 1)
            raise UserError(
                f"{title} is a {kind}. hpcdl takes its place: give the plain module. To keep DDP "
                "or fully_shard within groups of ranks, give `hpcdl run` a --group-size."
            )
        unsaved = owner._non_persistent_buffers_set
        for attribute, tensor in (owner._parameters | owner._buffers).items():
            if tensor is not None and attribute not in unsaved:
                yield ".".join([*parts, attribute]), owner, attribute


def _check(name: str, tensor: Tensor) -> None:
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    if nn.parameter.is_lazy(tensor):
        problem = "is lazy, and has no shape yet. Run one batch through the model first"
    elif tensor.device.type not in ("cpu", "cuda"):
        problem = f'is on the device "{tensor.device.type}". Put it on a CPU or a CUDA GPU'
    elif tensor.layout != torch.strided or tensor.is_quantized:
        problem = "is sparse or quantised. Make it dense, or a buffer with persistent=False"
    elif is_dtensor(tensor) and not (is_started() and is_by_rows(tensor)):
        problem = "is not sharded by rows over hpcdl.torch.mesh(), as fully_shard does by default"
    elif type(tensor) not in (Tensor, nn.Parameter) and not (is_frozen or is_dtensor(tensor)):
        problem = f"is a {type(tensor).__name__}, and only plain tensors can be exchanged"
    else:
        return
    raise UserError(f"the model's {name} {problem}.")


def _check_tie(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    one, other = ((t.shape, t.stride(), t.dtype, t.requires_grad) for t in (tensor, first))
    if one != other:
        raise UserError(
            f"the model's {name} shares memory with {first_name}, as another view of it. Tie them "
            "by assigning one Parameter to both, and take the view in `forward`."
        )
