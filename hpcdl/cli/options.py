"""Options and output that several commands share."""

import codecs
import importlib.util
import runpy
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hpcdl.files import text_encoding

Decorator = Callable[[Callable[..., object]], Callable[..., object]]

# Paths are checked where they are opened, on one rank, where the message can be more helpful.
PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class TwoForms(click.Command):
    """A command that hands over to another, with other arguments, if one option is given."""

    other_form: tuple[str, click.Command]

    def form_for(self, args: list[str]) -> click.Command:
        option, other = self.other_form
        return other if any(word.partition("=")[0] == option for word in args) else self

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        return click.Command.make_context(self.form_for(args), info_name, args, parent, **extra)


class StrictGroup(click.Group):
    """Refuses a repeated option of a command, of which click would silently keep the last."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            form = command.form_for(rest) if isinstance(command, TwoForms) else command
            own = click.Context(form, ctx, name, **form.context_settings)
            for option, count in Counter(form.make_parser(own).parse_args([*rest])[2]).items():
                is_single = isinstance(option, click.Option) and not option.is_flag
                if count > 1 and is_single and not option.multiple:
                    own.fail(f"{max(option.opts, key=len)} is given twice, and takes only one.")
        return name, command, rest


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
    help="Python code to run first, to register your own layers or PyTorch models.",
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
    help="The encoding of text files, such as cp1251.  [default: UTF-8, UTF-16 or Windows-1252]",
)


def _parse_tries(context: object, option: object, assignments: tuple[str, ...]) -> dict[str, str]:
    tries = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise click.BadParameter(f"{assignment!r} is not KEY=V1,V2 or KEY=LOW:HIGH.")
        if key in tries:
            raise click.BadParameter(f"{key} is given twice. List all its values in one --try.")
        tries[key] = text
    return tries


def stacked(*options: Decorator) -> Decorator:
    """Combine several options into one decorator. `--help` lists them in this order."""

    def decorate(command: Callable[..., object]) -> Callable[..., object]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


sweep_options = stacked(
    click.option(
        "--try",
        "tries",
        multiple=True,
        metavar="KEY=V1,V2|KEY=LOW:HIGH[:log]",
        callback=_parse_tries,
        help="A config key to search, with a list or a range of values. Repeat it for more keys.",
    ),
    click.option(
        "--trials",
        type=click.IntRange(min=1),
        metavar="T",
        help="The number of trials.  [default: the whole grid, or 20 with a range]",
    ),
    click.option(
        "--prune/--no-prune",
        default=None,
        help="Stop unpromising trials early.  [default: on, except for a whole grid]",
    ),
)


def parse_overrides(assignments: tuple[str, ...]) -> dict[str, Any]:
    from hpcdl.config import parse_value

    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise click.BadParameter(f"{assignment!r} is not KEY=VALUE, as in train.epochs=10.")
        if key in overrides and overrides[key] != parse_value(text):
            raise click.BadParameter(f"{key} is given twice, with different values.")
        overrides[key] = parse_value(text)
    return overrides


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, assignments: parse_overrides(assignments),
    help="Change a config key, as in --set train.epochs=10.",
)
