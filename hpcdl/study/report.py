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
    """Reports the scores of runs, cross-validation studies and sweeps, side by side.

    Args:
        *folders: The output folders to report on. Each later one is compared with the first.
        format: "table", "json", "csv", "markdown", "latex" or "html".
        names: A name to show for each folder, instead of its path.

    Returns:
        The text of the report.

    Raises:
        UserError: If the format is unknown, the number of names is wrong, or a folder is not a
            finished run, a finished study or a sweep.
    """
    if format not in FORMATS:
        raise UserError(f"there is no format {format!r}. {suggest(format, FORMATS)}")
    if not folders or len(names) not in (0, len(folders)):
        raise UserError("give at least one run or study, and a name for each of them or for none.")
    return FORMATS[format]([result_of(Path(p), n) for p, n in zip_longest(folders, names)])
