"""From NumPy arrays to a trained model and its predictions."""

import numpy as np

import hpcdl

x = np.random.default_rng(0).normal(size=(2000, 8))
y = np.where(x[:, 0] > x[:, 1], "left", "right")

with hpcdl.ShardWriter("train") as writer:
    writer.append(x, y)

summary = hpcdl.train("mlp", "train", "run", overrides={"validation.fraction": 0.1})
print(summary["valid"]["accuracy"])
print(hpcdl.load("run").predict(x[:3]))
