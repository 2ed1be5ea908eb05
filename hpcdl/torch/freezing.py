"""The key train.freeze, for a registered module."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from hpcdl.config import SettingError
from hpcdl.errors import suggest


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern covers the parameters and submodules that it names, and all within those."""
    parameters = [*module.named_parameters(remove_duplicate=False)]
    for pattern in patterns:
        if not (chosen := [each for name, each in parameters if _covers(pattern, name)]):
            layers = dict.fromkeys(
                _plain(name).rpartition(".")[0] or name for name, _ in parameters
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
    return fnmatchcase(_plain(name), pattern) or fnmatchcase(_plain(name), f"{pattern}.*")


def _plain(name: str) -> str:
    """As it is without `torch.compile`."""
    return name.replace("_orig_mod.", "")
