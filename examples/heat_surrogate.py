"""A field-to-field surrogate of heat flow: the U-Net of unet.py, beside a linear model.

python heat_surrogate.py [SAMPLES [EPOCHS]]
"""

import sys
from pathlib import Path

import numpy as np
from unet import simulate

import hpcdl

count, epochs = map(int, [*sys.argv[1:], *["2000", "10"][len(sys.argv) - 1 :]])
(x, y), (new_x, new_y) = simulate(count, seed=0), simulate(200, seed=1)
with hpcdl.ShardWriter("plates") as writer:
    writer.append(x, y)

settings = {"train.epochs": epochs, "augment.flip": True}  # which mirrors the targets too
hpcdl.train(
    Path(__file__).with_name("unet.toml"),
    "plates",
    "surrogate",
    overrides=settings,
    quiet=True,
    callback=lambda seen: print(
        f"epoch {seen['epochs']:.0f}: {seen['metrics']['relative_error']:.3f}"
    ),
)

linear = np.linalg.lstsq(x.reshape(count, -1), y.reshape(count, -1))[0]
guesses = {
    "the mean field": y.mean(axis=0).ravel(),
    "least squares": new_x.reshape(200, -1) @ linear,
    "U-Net": hpcdl.load("surrogate").predict(new_x),
}
truth = new_y.reshape(200, -1)
for name, guess in guesses.items():
    errors = np.linalg.norm(guess - truth, axis=1) / np.linalg.norm(truth, axis=1)
    print(f"{name:15} relative error {errors.mean():.3f}")
