"""Where a key from --set means more than it does in a file, or has no effect, the run says so."""

from collections.abc import Iterator, Set

from msgspec.structs import replace as changed

from hpcdl.config import Config
from hpcdl.data.manifest import Schema


def with_given(
    config: Config, given: Set[str], workers: int, targets: int
) -> tuple[Config, list[str]]:
    """What is `given` for one run takes the place of the config's keys that it competes with."""
    notices, easgd = [], config.easgd
    if "model.name" in given:  # as in `train mlp --set model.name=mine`
        config = changed(config, layers=())
    rates = sorted(given & {"optimizer.lr", "schedule.warmup"})
    if rates and "schedule.tuned_for" not in given:
        if 0 < (tuned_for := config.schedule.tuned_for) < workers:
            notices.append(
                f"With {rates[0]} from --set, the rate and warm-up are as written. In the file "
                f"they would be scaled up for {workers} workers: for that, add --set "
                f"schedule.tuned_for={tuned_for}."
            )
        config = changed(config, schedule=changed(config.schedule, tuned_for=0))
    if "optimizer.lr" in given and "optimizer.lr_per_target" not in given:
        optimizer = config.optimizer
        if (
            optimizer.name == "sgd"
            and 0 < (most := targets * optimizer.lr_per_target) < optimizer.lr
        ):
            notices.append(
                "optimizer.lr from --set is as written. In the file, optimizer.lr_per_target would "
                f"hold it down to {most:.3g}."
            )
        config = changed(config, optimizer=changed(optimizer, lr_per_target=0.0))
    is_elastic, is_outer = "easgd.alpha" in given, any(k.startswith("easgd.outer") for k in given)
    others = ["outer_lr", "outer_momentum"] if is_elastic else ["alpha"]
    if is_elastic != is_outer and (unset := [k for k in others if getattr(easgd, k) is not None]):
        config = changed(config, easgd=changed(easgd, **dict.fromkeys(unset)))
        notices.append(f"The config's easgd.{unset[0]} gives way to the other rule, from --set.")
    return config, notices


def without_effect(
    config: Config, given: Set[str], schema: Schema, has_valid: bool
) -> Iterator[str]:
    """A file may keep keys for another optimiser or dataset, so only those `given` count."""
    name, recordings = config.optimizer.name, f"on {schema.kind}" * (schema.kind != "recordings")
    reasons = {
        ("optimizer.momentum",): f"with {name}" * name.startswith("adam"),
        ("optimizer.nesterov",): f"with {name}" * (name != "sgd"),
        ("optimizer.betas", "optimizer.epsilon"): f"with {name}" * (name == "sgd"),
        ("schedule.steps", "schedule.factor"): 'unless schedule.kind is "step"'
        * (config.schedule.kind != "step"),
        ("batch.length", "batch.segment"): recordings,
        ("decode.beam",): f"on {schema.kind}" * (schema.kind != "utterances"),
        ("validation.fraction",): "with --valid" * has_valid,
    }
    for keys, reason in reasons.items():
        yield from (f"{key} has no effect {reason}." for key in keys if reason and key in given)
