"""Options and output that several commands share."""

import codecs
import importlib.util
import runpy
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import click

from hpcdl.files import text_encoding

# Paths are checked where they are opened, on one rank, with a message that gives the cure.
PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class TakesDataOnce(click.Command):
    """click keeps only the last of a repeated option, which here would drop data in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option in (each for each in given if given[each] > 1):
            if option.name in ("x", "group", "weight", "masks", "ignore"):
                raise click.UsageError(f"{option.opts[0]} is given twice, and takes only one.", ctx)
        return super().parse_args(ctx, args)


def echo_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def load_plugins(names: tuple[str, ...]) -> None:
    for name in names:
        if name.endswith(".py"):
            if not Path(name).is_file():
                raise click.BadParameter(f"there is no file {name}.")
            runpy.run_path(name)
        elif importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
        else:
            raise click.BadParameter(f"there is no module {name}.")


plugin = click.option(
    "--plugin",
    multiple=True,
    metavar="FILE.py|MODULE",
    callback=lambda context, option, names: load_plugins(names),
    expose_value=False,
    help="Python code to run first, which registers your own layers or PyTorch models.",
)


def _set_encoding(context: click.Context, option: object, name: str | None) -> None:
    try:
        "".encode(name or "utf-8")
    except (LookupError, ValueError) as error:
        raise click.BadParameter(f"{name!r} is not an encoding such as cp1251.") from error
    token = text_encoding.set(name and codecs.lookup(name).name)
    context.call_on_close(lambda: text_encoding.reset(token))


encoding = click.option(
    "--encoding",
    metavar="NAME",
    callback=_set_encoding,
    expose_value=False,
    help="Of its text files, such as cp1251.  [default: UTF-8, UTF-16 or Windows-1252]",
)


def parse_overrides(assignments: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise click.BadParameter(f"{assignment!r} is not KEY=VALUE, as in train.epochs=10.")
        overrides[key] = _value(text)
    return overrides


def _value(text: str) -> Any:
    """TOML, but forgiving: words need no quotes, and .5 is a number."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            return float(text)
        except ValueError:
            return {"true": True, "false": False}.get(text.lower(), text)


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, assignments: parse_overrides(assignments),
    help="Change a config key, as in --set train.epochs=10.",
)
