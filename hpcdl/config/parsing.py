"""Reads a config file and its overrides, and words what is wrong with them."""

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
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli_w
from msgspec import inspect

from hpcdl.config.settings import Config, Settings
from hpcdl.errors import UserError, suggest
from hpcdl.files import explained, open_text

LARGEST_WHOLE = 2**31 - 1  # the kernels count in 32 bits

ConfigSource = Path | Mapping[str, Any]  # a TOML file, or the tables that one would hold
S = TypeVar("S", bound=Settings)
MOST_BYTES = 1 << 20
MOST_NESTING = 32
# Strings and comments come whole, so that the marks inside them do not count.
_TOKEN = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*|[][{}.,=\n]""")
_CURES = {
    r"=\s*[+-]?\d+,\d": "Write numbers with a decimal point, and no commas.",
    "[\u2018\u2019\u201c-\u201e]": "Write straight quotes.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
}


class SettingError(UserError):
    """What is wrong with one key. Whoever knows where the key came from adds that."""

    blames_settings = True

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key

    def located(self, source: ConfigSource, overrides: Mapping[str, Any]) -> UserError:
        error = self._located(source, overrides)
        error.blames_settings = True
        return error

    def _located(self, source: ConfigSource, overrides: Mapping[str, Any]) -> UserError:
        if any(f"{key}.".startswith(f"{self.key}.") for key in overrides):
            return UserError(f"--set: {self}")
        if not isinstance(source, Path):
            return UserError(f"the config: {self}")
        # A layer, or a key that it lacks, is shown by its type.
        for key in self.key, f"{self.key}.type", f"{self.key.rpartition('.')[0]}.type":
            with suppress(UserError):  # the file may be gone by now
                if line := line_of(source, key):
                    return UserError(f"{source}: {self} See line {line}.")
        return UserError(f"{source}: {self}")


def load_config(source: ConfigSource, overrides: Mapping[str, Any], locates: bool = True) -> Config:
    """`overrides` maps dotted keys, such as "train.epochs" or "layers.0.size", to values."""
    table = tables_of(source)
    try:
        for key, value in overrides.items():
            _override(table, key, value)
        _replace_retired_wire(table)
        return parse_table(Config, table)
    except SettingError as error:
        raise error.located(source, overrides) if locates else error from None


def tables_of(source: ConfigSource) -> dict[str, Any]:
    return read_toml(source) if isinstance(source, Path) else copy.deepcopy(dict(source))


def parse_value(text: str) -> Any:
    """TOML, but forgiving: words need no quotes, and .5 is a number."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            return float(text)
        except ValueError:
            return {"true": True, "false": False}.get(text.lower(), text)


def to_toml(config: Config, leave_out: Container[str] = ()) -> str:
    """`leave_out` names tables."""
    table = msgspec.to_builtins(config)
    layers = table.pop("layers")
    tables = {name: _set_keys(each) for name, each in table.items() if name not in leave_out}
    blocks = [tomli_w.dumps({name: keys}) for name, keys in tables.items() if keys]
    # Short tables would otherwise be written inline, one layer to a line.
    blocks += [
        "[[layers]]\n" + tomli_w.dumps({"layers": _set_keys(layer)}).removeprefix("[layers]\n")
        for layer in layers
    ]
    return "\n".join(blocks)


def flat_settings(config: Config) -> dict[str, Any]:
    """Every value as JSON holds it, by its dotted key. "layers" stays one list."""
    tables = msgspec.json.decode(msgspec.json.encode(config, order="sorted"))
    layers = {"layers": tables.pop("layers")}
    return {f"{name}.{k}": v for name, table in tables.items() for k, v in table.items()} | layers


def _set_keys(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, in a layer's body either."""
    kept = {key: value for key, value in table.items() if value is not None}
    for key, value in kept.items():
        if isinstance(value, list):
            kept[key] = [_set_keys(each) if isinstance(each, dict) else each for each in value]
    return kept


def _override(table: Any, dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    if len(parents) > MOST_NESTING:
        raise SettingError(parents[0], f"nests over the limit of {MOST_NESTING} levels.")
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
    """Checks a table key by key, so that a message can name the key at fault."""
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
        value = _plain(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise msgspec.ValidationError
        parsed = msgspec.convert(value, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        wanted = described(inspect.type_info(kind))
        raise SettingError(key, f"must be {wanted}, not {_shown(value)}.") from error
    if isinstance(parsed, int) and parsed > LARGEST_WHOLE:
        raise SettingError(key, f"is over the limit of {LARGEST_WHOLE:,}.")
    return parsed


def _plain(value: Any) -> Any:
    """NumPy's scalars and arrays as Python's, as a search over settings gives them."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)] if isinstance(value, list) else (*map(_plain, value),)
    return value.tolist() if hasattr(value, "tolist") else value


def _nearest(prefix: str, name: str, siblings: Mapping[str, object]) -> str:
    """Suggests a key of the same table, or else a key that belongs in another table."""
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


def read_toml(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        cure = next((cure for fault, cure in _CURES.items() if re.search(fault, line)), "")
        raise UserError(f"{path} is not valid TOML: {error}. {cure}".rstrip()) from error


def line_of(path: Path, key: str) -> int | None:
    """tomllib keeps no places, so this finds the mention whose renaming makes the key vanish."""
    text, parts = _text(path), key.split(".")
    name = re.compile(rf"(?<![\w-]){re.escape(parts[-1])}(?=[\"']?[ \t]*[=.\]])")
    ends = [mention.end() for mention in name.finditer(text)]

    def vanishes(renamed: int) -> bool:
        try:
            node: Any = tomllib.loads(name.sub(r"\g<0>--", text, renamed) if renamed else text)
            for part in parts:
                node = node[int(part) if isinstance(node, list) else part]
        except (LookupError, TypeError, ValueError, RecursionError):
            return True
        return False

    renamed = bisect_left(range(len(ends) + 1), True, key=vanishes)
    return text.count("\n", 0, ends[renamed - 1]) + 1 if 0 < renamed <= len(ends) else None


def _text(path: Path) -> str:
    with explained("read", path):
        if path.stat().st_size > MOST_BYTES:
            raise UserError(
                f"{path} is too long for a config, whose limit is {MOST_BYTES >> 20} MiB. "
                "`hpcdl init mlp` prints one."
            )
    with open_text(path) as file:
        # As class names are stored: text that was pasted often has other spaces and accents.
        text = unicodedata.normalize("NFC", file.read()).replace("\xa0", " ")
    _check_nesting(path, text)
    return text


def _check_nesting(path: Path, text: str) -> None:
    """tomllib's time and memory grow with the square of a dotted key's depth."""
    line, brackets, dots = 1, 0, 0
    for token in _TOKEN.findall(text):
        line += token == "\n"
        brackets += (token in "[{") - (token in "]}")
        dots = 0 if token in ",=\n" else dots + (token == ".")
        if max(brackets, dots) > MOST_NESTING:
            raise UserError(
                f"{path} is not valid TOML for a config: line {line} nests over the limit of "
                f"{MOST_NESTING} levels."
            )
