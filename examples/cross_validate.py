"""Cross-validates an LSTM by subject, and prints the table for a paper."""

import numpy as np

import hpcdl

random = np.random.default_rng(0)
with hpcdl.ShardWriter("nights", classes=["wake", "sleep"]) as writer:
    for night in range(12):
        x = random.normal(size=(200, 4))
        writer.append_recording(x, (x[:, 0] > 0).astype(int), group=f"subject {night // 2}")

config = {"batch": {"size": 4}, "layers": [{"type": "lstm", "size": 8}, {"type": "connected"}]}
result = hpcdl.crossval(config, "nights", "study", folds=3, quiet=True)
print(hpcdl.report("study", format="markdown"))
print(result["test"]["kappa"])
