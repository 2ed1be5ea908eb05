"""Options and output that several commands share."""

import importlib.util
import runpy
from pathlib import Path

import click

# Paths are checked where they are opened, on one rank, with a message that gives the cure.
PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def echo_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def _load_plugins(context: object, option: object, names: tuple[str, ...]) -> None:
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
    callback=_load_plugins,
    expose_value=False,
    help="Python code to run first, which registers layers of your own.",
)
