"""A table with categorical columns and a rare class, beside scikit-learn's boosted trees.

python rare_class.py TABLE.csv LABEL RARE_CLASS [SPLITS]. Both are tuned without the test rows.
"""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.preprocessing import OrdinalEncoder

import hpcdl

table, label, rare, splits = *sys.argv[1:], *["5"][len(sys.argv) - 4 :]
header, *rows = csv.reader(Path(table).read_text().splitlines())
cells = np.array(rows)
x, y = np.delete(cells, header.index(label), axis=1), cells[:, header.index(label)] == rare


def ours(train: np.ndarray, test: np.ndarray, folder: Path) -> np.ndarray:
    folder.mkdir()
    for name, part in {"train": train, "test": test}.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *cells[part]])
    words = "import", "csv", folder / "train.csv", "--label", label, "-o", folder / "train"
    subprocess.run([sys.executable, "-m", "hpcdl", *words], check=True, stdout=subprocess.DEVNULL)
    tries = {
        "optimizer.lr": [1e-3, 1e-2],
        "optimizer.weight_decay": [0.1, 3],
        "layers.0.size": [32, 128],
    }
    config = {
        "train": {"epochs": 10},
        "data": {"clip": 5},
        "optimizer": {"name": "adamw"},
        "validation": {"metric": f"average_precision:{rare}"},
        "layers": [
            {"type": "connected", "activation": "relu"},
            {"type": "dropout"},
            {"type": "connected"},
        ],
    }
    hpcdl.sweep(config, folder / "train", folder / "sweep", tries, quiet=True)
    model = hpcdl.load(folder / "sweep")
    return model.probabilities(folder / "test.csv")[:, model.classes.index(rare)]


def trees(train: np.ndarray, test: np.ndarray, folder: Path) -> np.ndarray:
    is_text = np.array([any(cell[:1].isalpha() for cell in column) for column in x.T])
    numbers = np.where(is_text, OrdinalEncoder().fit_transform(x), x).astype(float)
    grid = {"learning_rate": [0.02, 0.1], "max_depth": [2, 5], "min_samples_leaf": [20, 100]}
    model = HistGradientBoostingClassifier(categorical_features=is_text, random_state=0)
    search = GridSearchCV(model, grid, scoring="average_precision", cv=3)
    return search.fit(numbers[train], y[train]).predict_proba(numbers[test])[:, 1]


parts = [*StratifiedShuffleSplit(int(splits), test_size=0.25, random_state=0).split(x, y)]
print(f"{len(y):,} rows, of which {y.mean():.1%} are {rare}. AUROC, and average precision:")
for name, fit in {"hpcdl": ours, "boosted trees": trees}.items():
    pairs = [
        (y[test], fit(train, test, Path(f"split-{n}"))) for n, (train, test) in enumerate(parts)
    ]
    for metric in roc_auc_score, average_precision_score:
        scores = [metric(*pair) for pair in pairs]
        print(f"{name:14} {np.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})")
