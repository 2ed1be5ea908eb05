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
