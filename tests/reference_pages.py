"""Writes the manual's reference of commands and config keys from the code: `make reference`."""

import inspect
import json
import re

import click
import msgspec

from hpcdl.checkpoint.restore import FIXED_KEYS, FIXED_TABLES
from hpcdl.config import Config
from hpcdl.config.parsing import described
from hpcdl.native.layers import residual  # noqa: F401 (it registers itself)
from hpcdl.native.layers.registry import LAYERS
from hpcdl.study.folder import FREE_KEYS
from tests.released.interface import commands
from tests.support import ROOT

NOTICE = "<!-- Written from the code by `make reference`. Do not edit. -->"
KEYS = """A config is a TOML file, in which `train.epochs` is `epochs` in the table `[train]`.
`hpcdl init mlp` prints one to start from, and `--set KEY=VALUE` changes any key for one run.

The last column says where a key may have another value: when a *run* is
[resumed](cluster.md#checkpoints-and-resuming), and between the runs of a [*study*](studies.md)."""
LAYER_TABLES = """Each `[[layers]]` table has a `type`, and these options. `--set layers.0.size=256`
changes one. No layer may change on resume. [Models](models.md) says what each layer does."""


def table(*rows):
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows)
    header, *rest = (f"| {line} |" for line in lines)
    return "\n".join([header, "| --- " * len(rows[0]) + "|", *rest])


def command_sections():
    for path, command in list(commands())[1:]:
        context = click.Context(command, show_default="import" in path or "generate" in path)
        yield f"{'#' * (1 + path.count(' '))} {path.removeprefix('hpcdl ')}"
        yield " ".join([f"    {path}", *command.collect_usage_pieces(context)])
        yield from filter(None, [inspect.cleandoc(command.help), command.epilog])
        shown = (each for each in command.params if isinstance(each, click.Option))
        if options := [*filter(None, (each.get_help_record(context) for each in shown))]:
            rows = ((f"`{flag}`", " ".join(text.split())) for flag, text in options)
            yield table(("option", "meaning"), *rows)


def comment(settings, key):
    """The one after a key, or on the line above it."""
    found = re.search(
        rf"(?:^ +# (.*)\n)? +{key}: .*?(?:  # (.*))?$", inspect.getsource(settings), re.M
    )
    text = found[1] or found[2]
    return text[0].upper() + text[1:].rstrip(".") + "."


def fields(settings):
    for field in msgspec.structs.fields(settings):
        default = f"`{json.dumps(field.default)}`" if not field.required else "required"
        values = described(msgspec.inspect.type_info(field.type)).removeprefix("one of ")
        yield field.name, default.replace("`null`", "unset"), values


def may_change(key):
    in_run = key not in FIXED_KEYS and not key.startswith(FIXED_TABLES)
    return ", ".join(
        ["run"] * in_run
        + ["run, upwards"] * (key == "train.epochs")
        + ["study"] * key.startswith(FREE_KEYS)
    )


def config_sections():
    for section in msgspec.structs.fields(Config)[:-1]:
        yield f"## {section.name}"
        rows = [("key", "default", "meaning", "takes", "may change in a")]
        for name, default, values in fields(section.type):
            key = f"{section.name}.{name}"
            rows.append((f"`{key}`", default, comment(section.type, name), values, may_change(key)))
        yield table(*rows)
    yield from ("## layers", LAYER_TABLES)
    rows = [("type", "option", "default", "takes")]
    for kind, layer in LAYERS.items():
        options = [(f"`{name}`", *rest) for name, *rest in fields(layer.Options)] or [("",) * 3]
        rows += [(f"`{kind}`" * (each is options[0]), *each) for each in options]
    yield table(*rows)


def pages():
    commands_page = "# Commands", NOTICE, "`hpcdl COMMAND --help` prints the same."
    return {
        "commands.md": "\n\n".join([*commands_page, *command_sections()]) + "\n",
        "config.md": "\n\n".join(["# Config keys", NOTICE, KEYS, *config_sections()]) + "\n",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (ROOT / "docs" / name).write_text(text)
