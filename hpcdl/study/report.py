"""`hpcdl.report`."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from hpcdl.errors import UserError, import_extra, suggest
from hpcdl.files import PathLike
from hpcdl.study import tables
from hpcdl.study.results import Result, result_of


def _html(results: Sequence[Result]) -> str:
    import_extra("matplotlib", "plots")
    import_extra("jinja2", "plots")
    from hpcdl.study.page import page

    return page(results)


FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    "table": tables.terminal,
    "json": tables.as_json,
    "csv": tables.as_csv,
    "markdown": tables.markdown,
    "latex": tables.latex,
    "html": _html,
}


def report(*folders: PathLike, format: str = "table", names: Sequence[str] = ()) -> str:
    """Runs, studies and sweeps together, as "table", "json", "csv", "markdown", "latex" or "html".

    `names` stand in for the folders' paths. A study with an unfinished run raises `UserError`.
    """
    if format not in FORMATS:
        raise UserError(f"there is no format {format!r}. {suggest(format, FORMATS)}")
    if not folders or len(names) not in (0, len(folders)):
        raise UserError("give one study or run or more, and a name for each of them or for none.")
    return FORMATS[format]([result_of(Path(p), n) for p, n in zip_longest(folders, names)])
