"""Matches a dataset's inputs, targets and classes to a model's by name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from hpcdl.data import HostArray
from hpcdl.data.manifest import Schema, indicator_name, mark_name
from hpcdl.data.preprocessing import AudioSettings, EdfSettings
from hpcdl.errors import UserError, some
from hpcdl.text import column_key

T = TypeVar("T")
Places = list[int] | None  # the data's index for each of the model's names; None is the same order

AS_TRAINED = "Import it with the same options as the training data."


class Mismatch(UserError):
    """The data does not fit the model. `fact` is the message without its advice."""

    def __init__(self, fact: str, cure: str = AS_TRAINED) -> None:
        super().__init__(f"{fact} {cure}".rstrip())
        self.fact = fact


class Alignment(NamedTuple):
    """How to reorder a dataset so that it matches a model."""

    inputs: Places = None  # along the last axis; -1 for a category that the data lacks
    targets: Places = None
    classes: Places = None  # -1 for a class that the data lacks
    unknown: tuple[str, ...] = ()  # the data's categories that the model lacks
    shift: HostArray | None = None  # from the data's offsets to the model's, after reordering


def fits_task(data: Schema, model: Schema) -> bool:
    """Return whether the data suits the model's task. Targets of 0 and 1 may serve as labels."""
    return data.task == model.task or (data.task, model.task) == ("regress", "multilabel")


def align(name: object, data: Schema, model: Schema, labelled: bool = True) -> Alignment:
    """Work out how to reorder data for a model.

    Args:
        name: What messages call the data, usually its path.
        data: The schema of the data.
        model: The schema of the model's training data.
        labelled: Whether the labels must match too.

    Returns:
        The data's index for each of the model's inputs, targets and classes.

    Raises:
        Mismatch: If the two differ in a way that reordering cannot fix.
    """
    if data.kind != model.kind:
        raise Mismatch(f"{name} holds {data.kind}, but the model takes {model.kind}.")
    _check_preprocessing(name, data, model)
    inputs, indicators = _input_places(name, data, model), data.indicators
    shape = data.shape if inputs is None else (*data.shape[:-1], len(inputs))
    if shape != model.shape:
        raise Mismatch(
            f"{name} has inputs of shape {list(data.shape)}, but the model takes "
            f"{list(model.shape)}."
        )
    _check_units(name, _reordered(data.units, inputs), model.units, input_names(model), "inputs")
    taken, used = set(inputs or ()), {*map(column_key, model.categories)}
    unknown = tuple(
        name
        for place, name in enumerate(data.features if inputs else ())
        if place not in taken and column_key(indicators.get(name, [name])[0]) in used
    )
    shift = _shift(data, model, inputs)
    if not labelled:
        return Alignment(inputs, unknown=unknown, shift=shift)
    if data.task is None:
        raise Mismatch(f"{name} has no labels, so only `hpcdl predict` can use it.", "")
    if not fits_task(data, model):
        raise Mismatch(
            f"{name} is a dataset to {data.task}, but the model's task is to {model.task}.",
            f"Import it with --task {model.task}.",
        )
    shapes = data.target_shape, model.target_shape
    if all(shapes) and shapes[0] != shapes[1]:
        raise Mismatch(
            f"{name} has targets of shape {list(shapes[0])}, but the model gives {list(shapes[1])}."
        )
    targets = target_places(name, data, model)
    units = _reordered(data.target_units, targets)
    _check_units(name, units, model.target_units, model.targets, "targets")
    # A character that the model lacks counts as an error.
    is_same = not data.has_classes or data.classes == model.classes
    classes = None if is_same else _class_places(data.classes, model.classes)
    return Alignment(inputs, targets, classes, unknown, shift)


def _shift(data: Schema, model: Schema, inputs: Places) -> HostArray | None:
    if not (data.offsets or model.offsets):
        return None
    own = np.append(data.offsets or np.zeros(data.shape), 0)[inputs or slice(-1)]
    shift = own - (model.offsets or 0.0)
    return shift if shift.any() else None


def ordered_like(data: Schema, model: Schema) -> Schema:
    """Return `data` reordered so that the names it shares with the model are in the same places."""
    inputs = _shared_first(input_names(data), input_names(model), _key_of(data))
    targets = _shared_first(_target_names(data), _target_names(model), column_key)
    is_same = data.has_classes and sorted(data.classes) == sorted(model.classes)
    settings = data.preprocessing
    if isinstance(settings, EdfSettings):
        settings = replace(settings, channels=_reordered(settings.channels, inputs))
    return replace(
        data,
        features=_reordered(data.features, inputs),
        preprocessing=settings,
        units=_reordered(data.units, inputs),
        offsets=_reordered(data.offsets, inputs),
        medians=_reordered(data.medians, inputs),
        targets=_reordered(data.targets, targets),
        target_units=_reordered(data.target_units, targets),
        classes=model.classes if is_same else data.classes,
    )


def input_names(schema: Schema) -> tuple[str, ...]:
    """Return the names of the columns or channels along the last axis, if they have names."""
    settings = schema.preprocessing
    return settings.channels if isinstance(settings, EdfSettings) else schema.features


def channel_key(name: str) -> str:
    """Return a key under which "Fpz-Cz", "eeg fpz-cz" and "EEG Fpz-Cz" are one channel."""
    return name.strip().lower().removeprefix("eeg ")


def same_unit(one: str, other: str) -> bool:
    """Return whether two units agree. An unknown unit, "", agrees with any other."""

    def key(unit: str) -> tuple[str, str]:
        prefix = unit[0] if unit[0] in "mM" and len(unit) <= 3 else ""  # mW is not MW
        return prefix, "".join(unit.casefold().split())

    return not (one and other) or key(one) == key(other)


def target_places(name: object, data: Schema, model: Schema) -> Places:
    ours, theirs = _target_names(data), _target_names(model)
    if ours and theirs:
        return _places(name, "targets", ours, theirs, column_key)
    if len(data.targets) != len(model.targets):
        raise Mismatch(
            f"{name} has the targets {some(data.targets)}, but the model has {some(model.targets)}."
        )
    return None


def _key_of(schema: Schema) -> Callable[[str], str]:
    return channel_key if isinstance(schema.preprocessing, EdfSettings) else column_key


def _input_places(name: object, data: Schema, model: Schema) -> Places:
    ours, theirs = input_names(data), input_names(model)
    if not (ours and theirs):
        return None
    is_expanded = data.categories or model.categories or data.gaps or model.gaps
    if data.features and is_expanded and ours != theirs:
        return _indicator_places(name, data, model)
    if data.features:
        return _places(name, "columns", ours, theirs, column_key)
    cure = f"If another stands for one, import it with --channel 'OTHER={theirs[0]}'."
    return _places(name, "channels", ours, theirs, channel_key, cure)


def _indicator_places(name: object, data: Schema, model: Schema) -> list[int]:
    """Match columns by any spelling of their names, and categories by any letter case."""
    columns = data.columns
    order = _places(name, "columns", columns, model.columns, column_key) or range(len(columns))
    own = {column: columns[at] for column, at in zip(model.columns, order, strict=True)}
    for column, own_column in own.items():
        if (column in model.categories) != (own_column in data.categories):
            raise Mismatch(
                f"{name} and the training data differ in whether {column!r} has numbers or "
                "categories.",
                f"Import both with --categorical {column!r}, or correct the column.",
            )
    names = own | {mark_name(column): mark_name(own[column]) for column in model.gaps}
    for column, wanted in model.categories.items():
        given = data.categories[own[column]]
        for category, at in zip(wanted, _class_places(given, wanted), strict=True):
            if at >= 0:
                names[indicator_name(column, category)] = indicator_name(own[column], given[at])
    places = {each: at for at, each in enumerate(data.features)}
    return [places.get(names[each], -1) if each in names else -1 for each in model.features]


def _target_names(schema: Schema) -> tuple[str, ...]:
    """Return the targets' names, or () if they only have the numbers that hpcdl gave them."""
    is_numbered = all(name in (f"y{at}", str(at)) for at, name in enumerate(schema.targets))
    return () if is_numbered else schema.targets


def _places(
    name: object,
    noun: str,
    ours: Sequence[str],
    theirs: Sequence[str],
    key: Callable[[str], str],
    cure: str = AS_TRAINED,
) -> Places:
    """Return the index in `ours` of each name in `theirs`, which must match exactly one."""
    if ours == theirs:
        return None
    found = _matches(ours, theirs, key)
    if missing := [each for each, places in zip(theirs, found, strict=True) if not places]:
        raise Mismatch(
            f"{name} lacks {noun} that the model takes: {some(missing)}. It has {some(ours)}.", cure
        )
    claims: dict[int, str] = {}
    for wanted, places in zip(theirs, found, strict=True):
        if places[1:] or places[0] in claims:
            alike = [ours[at] for at in places] if places[1:] else [claims[places[0]], wanted]
            raise Mismatch(
                f"{name} cannot be matched with the model, as these {noun} have one name: "
                f"{some(alike)}.",
                "Rename them, or give them in the model's order and spelling.",
            )
        claims[places[0]] = wanted
    return list(claims)


def _matches(
    ours: Sequence[str], theirs: Sequence[str], key: Callable[[str], str]
) -> list[list[int]]:
    """For each of `theirs`, list the indices in `ours` of that name, or else of its variants."""
    exact, near = defaultdict(list), defaultdict(list)
    for place, name in enumerate(ours):
        exact[name].append(place)
        near[key(name)].append(place)
    return [exact[name] or near[key(name)] for name in theirs]


def _class_places(ours: Sequence[str], theirs: Sequence[str]) -> list[int]:
    """Match classes by exact spelling, or 3.0 with 3 and YES with yes if neither side has both."""

    def key(name: str) -> str:
        return name.casefold().removesuffix(".0")

    found, spellings = _matches(ours, theirs, key), Counter(map(key, theirs))
    return [
        places[0] if places and (ours[places[0]] == name or spellings[key(name)] == 1) else -1
        for name, places in zip(theirs, found, strict=True)
    ]


def _shared_first(ours: Sequence[str], theirs: Sequence[str], key: Callable[[str], str]) -> Places:
    """Return an order of `ours` that puts each shared name where `theirs` has it."""
    if len(ours) != len(theirs) or ours == theirs:
        return None
    found = enumerate(_matches(ours, theirs, key))
    moves = {places[0]: wanted for wanted, places in found if len(places) == 1}
    fixed = {wanted: place for place, wanted in moves.items()}
    rest = (place for place in range(len(ours)) if place not in moves)
    return [fixed[wanted] if wanted in fixed else next(rest) for wanted in range(len(ours))]


def _reordered(values: tuple[T, ...], places: Places) -> tuple[T, ...]:
    """Reorder values. A single value applies to every column, and so is left as it is."""
    return tuple(values[at] for at in places) if places and values[1:] else values


def _check_units(
    name: object, ours: Sequence[str], theirs: Sequence[str], names: Sequence[str], noun: str
) -> None:
    for place in range(max(len(ours), len(theirs)) if ours and theirs else 0):
        own, wanted = ours[place % len(ours)], theirs[place % len(theirs)]
        if not same_unit(own, wanted):
            what = names[place] if len(names) == len(theirs) > 1 else f"its {noun}"
            raise Mismatch(
                f"{name} has {what} in {own!r}, but the training data had {wanted!r}.",
                "Convert the values. If the unit is the same, import them with --unit.",
            )


def _check_preprocessing(name: object, data: Schema, model: Schema) -> None:
    """Refuse features that have the right shape but were computed with other settings."""
    ours, theirs = data.preprocessing, model.preprocessing
    rates = [getattr(each, "rate", None) for each in (ours, theirs)]
    if all(rates) and rates[0] != rates[1]:
        raise Mismatch(
            f"{name} is sampled at {rates[0]:g} Hz, but the training data at {rates[1]:g}.",
            f"Resample it, as with --rate {rates[1]:g}.",
        )
    if not (isinstance(ours, AudioSettings) and isinstance(theirs, AudioSettings)):
        return
    for key, value in msgspec.structs.asdict(theirs).items():
        if getattr(ours, key) != value:
            raise Mismatch(
                f"{name} was imported with {key} {getattr(ours, key)}, but the training data "
                f"with {value}.",
                f"Import it again with --{key.replace('_', '-')} {value}.",
            )
