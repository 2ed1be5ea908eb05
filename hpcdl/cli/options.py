"""Options and output that several commands share."""

from pathlib import Path

import click

# Paths are checked where they are opened, on one rank, with a message that gives the cure.
PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def echo_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())
