"""A study of recipes.py over several seeds, in float32 and in bfloat16."""

import tempfile
from pathlib import Path

import click
from common import processor, spread
from recipes import STUDIES, Bench

PLUGIN = Path(__file__).with_name("bfloat16_plugin.py")


@click.command(help=__doc__)
@click.argument("study", type=click.Choice(list(STUDIES)))
@click.argument("source", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--seeds", default=3)
def main(study: str, source: Path, seeds: int) -> None:
    print(f"{study} on {processor()}; median (range) over {seeds} seeds")
    for precision in "float32", "bfloat16":
        results = []
        for seed in range(seeds):
            options = [f"--set=train.precision={precision}", f"--set=train.seed={seed}"]
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(Path(scratch), [*options, f"--plugin={PLUGIN}"], validate=False)
                results.append(STUDIES[study](source, bench))
        names = [name for name, value in results[0].items() if isinstance(value, float)]
        scores = (f"{name} {spread([each[name] for each in results], '.4g')}" for name in names)
        print(f"{precision}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
