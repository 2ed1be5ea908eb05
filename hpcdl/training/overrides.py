"""A key from --set acts as if it had been typed into the config, in place of its alternatives."""

from collections.abc import Iterator, Set

from msgspec.structs import replace as changed

from hpcdl.config import Config
from hpcdl.data.manifest import Schema


def without_alternatives(config: Config, given: Set[str]) -> Config:
    """Drops the file's keys that cannot stand beside one that is `given`."""
    easgd = config.easgd
    is_elastic, is_outer = "easgd.alpha" in given, any(k.startswith("easgd.outer") for k in given)
    if is_elastic and not is_outer:
        easgd = changed(easgd, outer_lr=None, outer_momentum=None)
    elif is_outer and not is_elastic:
        easgd = changed(easgd, alpha=None)
    train, validation = config.train, config.validation
    if "train.epochs" in given and "train.steps" not in given:
        train = changed(train, steps=None)
    if "validation.every" in given and "validation.every_steps" not in given:
        validation = changed(validation, every_steps=0)
    layers = () if "model.name" in given else config.layers
    return changed(config, train=train, easgd=easgd, validation=validation, layers=layers)


def without_effect(
    config: Config, given: Set[str], schema: Schema, has_valid: bool
) -> Iterator[str]:
    """Notes of `given` keys that do nothing. A file may keep keys for other uses, unremarked."""
    name, kind, mode = config.optimizer.name, schema.kind, config.easgd.mode
    cases = [
        (name.startswith("adam"), f"with {name}", ["optimizer.momentum"]),
        (name != "sgd", f"with {name}", ["optimizer.nesterov"]),
        (name == "sgd", f"with {name}", ["optimizer.betas", "optimizer.epsilon"]),
        (
            config.schedule.kind != "step",
            'unless schedule.kind is "step"',
            ["schedule.steps", "schedule.factor"],
        ),
        (kind != "recordings", f"on {kind}", ["batch.length", "batch.segment"]),
        (kind != "utterances", f"on {kind}", ["decode.beam"]),
        (bool(config.batch.total), "with batch.total", ["batch.accumulate"]),
        (mode in ("rounds", "gradients"), f"with {mode}", ["easgd.alpha", "easgd.overlap"]),
        (mode == "gradients", f"with {mode}", ["easgd.outer_lr", "easgd.outer_momentum"]),
        (bool(config.train.steps), "with train.steps", ["train.epochs"]),
        (has_valid, "with --valid", ["validation.fraction"]),
    ]
    for applies, reason, keys in cases:
        yield from (f"{key} has no effect {reason}." for key in keys if applies and key in given)
