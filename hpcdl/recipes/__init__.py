"""The commented configs that `hpcdl init` prints."""

from pathlib import Path

from hpcdl.errors import UserError, suggest


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def recipe_path(name: str) -> Path:
    known = recipes()
    if name not in known:
        raise UserError(f"there is no recipe {name!r}. {suggest(name, known)}")
    return known[name]


def config_path(given: Path) -> Path:
    """A recipe's name stands for its file, unless there is a file of that name."""
    return given if given.is_file() else recipes().get(str(given), given)
