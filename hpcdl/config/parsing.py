"""Reads a config and its overrides, and explains any mistake in them."""

import copy
import difflib
import json
import math
import re
import tomllib
import unicodedata
from bisect import bisect_left
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli_w
from msgspec import inspect

from hpcdl.config.settings import Config, Settings
from hpcdl.errors import UserError, suggest
from hpcdl.files import explained, open_text

ConfigSource = Path | Mapping[str, Any]  # a TOML file, or the tables that one would contain
S = TypeVar("S", bound=Settings)

LARGEST_WHOLE = 2**31 - 1  # the kernels count in 32 bits
MOST_BYTES = 1 << 20
MOST_NESTING = 64  # of lists and tables in one value
MOST_KEY_DOTS = 32  # tomllib's time and memory grow with the square of a dotted key's length
_LONG_KEY = re.compile(
    rf"""(\.[ \t]*+([\w-]++|"(\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){{{MOST_KEY_DOTS + 1}}}"""
)
_COMMON_MISTAKES = {
    r"^[^#\n]*=[ \t]*[+-]?\d+,\d": "Write numbers with a decimal point and no commas",
    "^[^#\"'\n]*[\u2018\u2019\u201c-\u201e]": "Write straight quotes",
    r"^[^#\n]*=[ \t]*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
}


class SettingError(UserError):
    """A mistake in one key. The caller that knows where the key came from calls `located`."""

    blames_settings = True

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key

    def located(self, source: ConfigSource, overrides: Mapping[str, Any]) -> UserError:
        """Return this error with its origin: --set, or the config and if possible the line."""
        if any(f"{key}.".startswith(f"{self.key}.") for key in overrides):
            error = UserError(f"--set: {self}")
        elif not isinstance(source, Path):
            error = UserError(f"the config: {self}")
        elif line := self._line_in(source):
            error = UserError(f"{source}: {self} See line {line}.")
        else:
            error = UserError(f"{source}: {self}")
        error.blames_settings = True
        return error

    def _line_in(self, path: Path) -> int | None:
        # A whole layer, or a key that is missing from one, is located by the layer's type.
        for key in self.key, f"{self.key}.type", f"{self.key.rpartition('.')[0]}.type":
            with suppress(UserError):  # the file may have been removed since it was read
                if line := _line_of(_read_text(path), key):
                    return line
        return None


def load_config(source: ConfigSource, overrides: Mapping[str, Any], locates: bool = True) -> Config:
    """Read a config, apply overrides to it and validate the result.

    Args:
        source: The path of a TOML file, or a mapping with the same tables.
        overrides: Values by dotted key, such as "train.epochs" or "layers.0.size".
        locates: Whether an error message should say where the bad key came from.

    Returns:
        The settings, with defaults for the keys that were not given.

    Raises:
        UserError: If the file cannot be read, or a key or value is not valid.
    """
    table = tables_of(source)
    try:
        for key, value in overrides.items():
            _override(table, key, value)
        _replace_retired_wire(table)
        return parse_table(Config, table)
    except SettingError as error:
        raise error.located(source, overrides) if locates else error from None


def tables_of(source: ConfigSource) -> dict[str, Any]:
    """Return a config's tables, unvalidated, as a copy that the caller may change."""
    return _read_toml(source) if isinstance(source, Path) else copy.deepcopy(dict(source))


def parse_value(text: str) -> Any:
    """Parse a TOML value leniently: words need no quotes, and .5 is a number."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            return float(text)
        except ValueError:
            return {"true": True, "false": False}.get(text.lower(), text)


def to_toml(config: Config, leave_out: Container[str] = ()) -> str:
    """Format a config as TOML, without the tables named in `leave_out`."""
    table = msgspec.to_builtins(config)
    layers = table.pop("layers")
    tables = {name: _without_none(each) for name, each in table.items() if name not in leave_out}
    blocks = [tomli_w.dumps({name: keys}) for name, keys in tables.items() if keys]
    # Short tables would otherwise be written inline, one layer to a line.
    blocks += [
        "[[layers]]\n" + tomli_w.dumps({"layers": _without_none(layer)}).removeprefix("[layers]\n")
        for layer in layers
    ]
    return "\n".join(blocks)


def flat_settings(config: Config) -> dict[str, Any]:
    """Return every setting as a JSON value, by its dotted key. "layers" stays one list."""
    tables = msgspec.json.decode(msgspec.json.encode(config, order="sorted"))
    layers = {"layers": tables.pop("layers")}
    return {f"{name}.{k}": v for name, table in tables.items() for k, v in table.items()} | layers


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys whose value is None, also in nested layers, since TOML has no null."""
    kept = {key: value for key, value in table.items() if value is not None}
    for key, value in kept.items():
        if isinstance(value, list):
            kept[key] = [_without_none(each) if isinstance(each, dict) else each for each in value]
    return kept


def _override(table: Any, dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    for part in parents:
        if isinstance(table, list):
            if not part.isdecimal() or float(part) >= len(table):
                raise SettingError(dotted_key, f"needs a position from 0 to {len(table) - 1}.")
            table = table[int(part)]
        elif isinstance(table, dict):
            table = table.setdefault(part, {})
    if not isinstance(table, dict):
        raise SettingError(dotted_key, "is not a setting. Keys look like train.epochs.")
    table[last] = value


def _replace_retired_wire(table: dict[str, Any]) -> None:
    """Runs that were stored with the bfloat16 wire resume with int8, which replaced it."""
    match table:
        case {"easgd": {"wire": str("bfloat16")} as easgd}:
            table["easgd"] = {**easgd, "wire": "int8"}


def parse_table(kind: type[S], table: Any, prefix: str = "") -> S:
    """Validate a table one key at a time, so that a SettingError can name the bad key."""
    if not isinstance(table, dict):
        name = prefix.rstrip(".")
        raise SettingError(name, f"must be a table, written [{name}], not {_shown(table)}.")
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for name, value in table.items():
        if name not in fields:
            raise SettingError(prefix + name, f"is not a setting. {_nearest(prefix, name, fields)}")
        values[name] = _parse_value(fields[name].type, value, prefix + name)
    for field in fields.values():
        if field.required and field.name not in values:
            raise SettingError(prefix + field.name, "is missing.")
    return kind(**values)


def _parse_value(kind: Any, value: Any, key: str) -> Any:
    if isinstance(kind, type) and issubclass(kind, Settings):
        return parse_table(kind, value, f"{key}.")
    try:
        value = _plain(value, key)
        if isinstance(value, float) and not math.isfinite(value):
            raise msgspec.ValidationError
        parsed = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        wanted = described(inspect.type_info(kind))
        raise SettingError(key, f"must be {wanted}, not {_shown(value)}.") from error
    if isinstance(parsed, int) and parsed > LARGEST_WHOLE:
        raise SettingError(key, f"is over the limit of {LARGEST_WHOLE:,}.")
    return parsed


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    """Convert NumPy scalars and arrays, which hyperparameter searches produce, to Python's."""
    if depth > MOST_NESTING:
        raise SettingError(key, f"is nested over the limit of {MOST_NESTING} levels.")
    convert = partial(_plain, key=key, depth=depth + 1)
    if isinstance(value, dict):
        return {convert(name): convert(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(convert, value))
    if isinstance(value, tuple):
        return tuple(map(convert, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _nearest(prefix: str, name: str, siblings: Mapping[str, object]) -> str:
    """Suggest a similar key, from the same table or from another one."""
    homes = {
        key: f"{section.name}.{key}"
        for section in msgspec.structs.fields(Config)
        for key in getattr(section.type, "__struct_fields__", ())
    }
    homes |= {"learning_rate": "optimizer.lr", "batch_size": "batch.size"}
    homes |= {key: prefix + key for key in siblings}
    if nearest := difflib.get_close_matches(name.lower(), homes, n=1):
        return f"Did you mean {homes[nearest[0]]}?"
    return suggest(name, siblings)


def _shown(value: Any) -> str:
    try:
        return json.dumps(value, default=str, ensure_ascii=False)[:80]
    except (ValueError, RecursionError):
        return "something too large to show"


def described(kind: inspect.Type) -> str:
    """Describe the values that a type allows, for messages and for the manual."""
    match kind:
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            bounds = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
            limits = [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
            return f"{noun} ({' and '.join(limits)})" if limits else noun
        case inspect.LiteralType():
            return "one of " + ", ".join(map(_shown, kind.values))
        case inspect.UnionType():
            members = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
            return " or ".join(map(described, members))
        case inspect.TupleType():
            return f"a list of {len(kind.item_types)}, each {described(kind.item_types[0])}"
        case (
            inspect.VarTupleType(item_type=inspect.DictType())
            | inspect.ListType(item_type=inspect.DictType())
        ):
            return "a list, each item a table, as [[double brackets]] start one"
        case inspect.VarTupleType():
            return f"a list, each item {described(kind.item_type)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.DictType(value_type=inspect.AnyType()):
            return "a table"
        case inspect.DictType():
            return f"a table, each value {described(kind.value_type)}"
        case _:
            return "text in quotes"


def _read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise UserError(
            f"{path} is not valid TOML for a config: it is nested over the limit of "
            f"{MOST_NESTING} levels."
        ) from error
    except ValueError as error:
        message = f"{path} is not valid TOML: {error}."
        for mistake, advice in _COMMON_MISTAKES.items():
            if found := re.search(mistake, text, re.MULTILINE):
                message += f" {advice} (line {_line_at(text, found.end())})."
        raise UserError(message) from error


def _read_text(path: Path) -> str:
    with explained("read", path):
        if path.stat().st_size > MOST_BYTES:
            raise UserError(
                f"{path} is too long for a config, whose limit is {MOST_BYTES >> 20} MiB. "
                "Run `hpcdl init mlp` to see an example."
            )
    with open_text(path) as file:
        # Pasted text often has no-break spaces and decomposed accents. Class names have neither.
        text = unicodedata.normalize("NFC", file.read()).replace("\xa0", " ")
    if found := _LONG_KEY.search(text):
        raise UserError(
            f"{path}: line {_line_at(text, found.start())} has a key that is over the limit of "
            f"{MOST_KEY_DOTS} dots."
        )
    return text


def _line_of(text: str, key: str) -> int | None:
    """Return the line that sets a dotted key.

    tomllib keeps no positions, so this searches for the mention of the key's last part that, once
    renamed, makes the key disappear from the parsed tables.
    """
    parts = key.split(".")
    name = re.compile(rf"(?<![\w-]){re.escape(parts[-1])}(?=[\"']?[ \t]*[=.\]])")
    ends = [mention.end() for mention in name.finditer(text)]

    def disappears(renamed: int) -> bool:
        try:
            node: Any = tomllib.loads(name.sub(r"\g<0>--", text, renamed) if renamed else text)
            for part in parts:
                node = node[int(part) if isinstance(node, list) else part]
        except (LookupError, TypeError, ValueError, RecursionError):
            return True
        return False

    renamed = bisect_left(range(len(ends) + 1), True, key=disappears)
    return _line_at(text, ends[renamed - 1]) if 0 < renamed <= len(ends) else None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
