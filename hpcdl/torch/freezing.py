"""The key train.freeze, for a registered module."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from hpcdl.config import SettingError
from hpcdl.errors import suggest
from hpcdl.torch.state_dicts import plain_name


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern covers the parameters and submodules that it names, and all within those."""
    parameters = [*module.named_parameters(remove_duplicate=False)]
    for pattern in patterns:
        if not (chosen := [each for name, each in parameters if _covers(pattern, name)]):
            layers = dict.fromkeys(
                plain_name(name).rpartition(".")[0] or name for name, _ in parameters
            )
            raise SettingError(
                "train.freeze",
                f"has {pattern!r}, which names no parameter. {suggest(pattern, layers)}",
            )
        for each in chosen:
            each.requires_grad_(False)
    if patterns and not any(each.requires_grad for _, each in parameters):
        raise SettingError("train.freeze", "leaves nothing to train.")


def fix_statistics(module: nn.Module, patterns: Sequence[str]) -> None:
    """A frozen batchnorm would still change its running statistics."""
    for name, each in module.named_modules():
        if getattr(each, "track_running_stats", False) and any(_covers(p, name) for p in patterns):
            each.eval()


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(plain_name(name), pattern) or fnmatchcase(plain_name(name), f"{pattern}.*")
