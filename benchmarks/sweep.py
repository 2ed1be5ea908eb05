"""How busy the cores are in a sweep with a one-rank trial on each, from its launch to its exit."""

import json
import os
import tempfile
import time
from pathlib import Path

from common import hpcdl, processor, random_images, spread

from hpcdl.launch.cores import allowed_cores

REPEATS, TRIALS_PER_CORE = 3, 4


def main() -> None:
    cores, busy, training = len(allowed_cores()), [], []
    with tempfile.TemporaryDirectory() as folder:
        data = random_images(Path(folder, "data"), 30_000, (28, 28))
        seeds = ",".join(map(str, range(TRIALS_PER_CORE * cores)))
        for out in (Path(folder, str(number)) for number in range(REPEATS)):
            before, began = sum(os.times()[2:4]), time.monotonic()
            options = f"--try=train.seed={seeds}", "--set=train.epochs=3", "-n", cores
            hpcdl("sweep", "mlp", "--data", data, "--out", out, *options)
            offered = cores * (time.monotonic() - began)
            summaries = (json.loads(each.read_text()) for each in out.glob("*/summary.json"))
            busy.append((sum(os.times()[2:4]) - before) / offered)
            training.append(sum(each["train_seconds"] for each in summaries) / offered)
    print(f"{cores} cores of {processor()}, {offered / cores:.0f} s a sweep")
    print(f"busy {spread(busy, '.1%')}; in the training of a trial {spread(training, '.1%')}")


if __name__ == "__main__":
    main()
