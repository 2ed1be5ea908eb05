"""Finds the checkpoint to resume from, and refuses one of other settings or data."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from hpcdl.checkpoint.fingerprint import FINGERPRINT, IF_RECORDED, first_difference
from hpcdl.checkpoint.format import Checkpoint, load_checkpoint
from hpcdl.checkpoint.hdf5 import is_whole
from hpcdl.checkpoint.shards import are_shards_whole
from hpcdl.config import Config, flat_settings
from hpcdl.errors import UserError, some
from hpcdl.state import StateLayout

# They decide the model, the epochs' plans, or what makes a model the best.
FIXED_TABLES = ("data", "batch", "decode", "model")
BUDGETS = "train.epochs", "train.steps"  # which may only grow
FIXED_KEYS = (
    *BUDGETS,
    "train.freeze",
    "train.seed",
    "augment.skip",
    "optimizer.name",
    "validation.fraction",
    "validation.metric",
    "validation.mode",
)
# Runs and studies that do not record one of these had this value.
NEWER_KEYS: dict[str, Any] = {"batch.accumulate": 1, "batch.total": None, "train.freeze": []}
NEWER_KEYS |= {"train.steps": None}


def identity(config: Config, train: str, valid: str | None) -> dict[str, Any]:
    """What must be the same for a run to resume, by its key or option. Data is by fingerprint."""
    keys = flat_settings(config)
    del keys["data.allow_leaks"]  # a resumed run takes it from its stored config
    layers = enumerate(keys.pop("layers"))
    fixed = {f"layers.{index}.{k}": v for index, layer in layers for k, v in layer.items()}
    fixed |= {k: v for k, v in keys.items() if k in FIXED_KEYS or k.startswith(FIXED_TABLES)}
    return fixed | {"--data": train, "--valid": valid}


def restore(
    paths: list[Path], layout: StateLayout, identity: dict[str, Any], is_held: bool = False
) -> tuple[Path, Checkpoint, list[str]]:
    """The first of these checkpoints that is whole, and what to tell the user."""
    notices: list[str] = []
    for path in paths:
        if is_whole(path) and are_shards_whole(path):
            checkpoint = load_checkpoint(path, layout, partial(refuse_changes, identity), is_held)
            return path, checkpoint, [*notices, f"Resuming from {path}, at {checkpoint.when}."]
        notices.append(f"{path} is damaged, so the one before it is used.")
    raise UserError(
        f"every checkpoint is damaged: {some(map(str, paths))}. Restore one, or start a new "
        "run, perhaps with --init-from this one's best.h5."
    )


def changed_error(difference: str) -> UserError:
    return UserError(
        f"the run cannot be resumed, as this differs from what it was trained with: {difference}. "
        "Put it back, or start a new run."
    )


def refuse_changes(now: dict[str, Any], then: dict[str, Any]) -> None:
    facts, earlier = now.get(FINGERPRINT, {}), then.get(FINGERPRINT, {})
    facts = {k: v for k, v in facts.items() if k in earlier or not k.startswith(IF_RECORDED)}
    if difference := first_difference(facts, earlier):
        raise changed_error(difference)
    then = NEWER_KEYS | then
    if "validate" in facts and not then["validation.mode"]:  # a script may have been asked for it
        then["validation.mode"] = now["validation.mode"]
    for key in (key for key in now | then if key != FINGERPRINT):
        has_grown = key in BUDGETS and now[key] and then[key] and now[key] > then[key]
        if now.get(key) != then.get(key) and not has_grown:
            change = f"is {json.dumps(now.get(key))}, but was {json.dumps(then.get(key))}"
            raise UserError(
                f"the run cannot be resumed: {key} {'is other data' if key[0] == '-' else change}. "
                "Put it back, or start a new run, perhaps with --init-from."
            )
