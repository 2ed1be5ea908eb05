"""Several runs in one job of four ranks, as importing PyTorch takes longer than any of them.

Each rank leaves what it saw of each in FOLDER/NAME.RANK.json.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch

import hpcdl
import hpcdl.state
from hpcdl.mpi.launcher import current_launch
from hpcdl.torch.trees import as_array
from tests.torch.models import Awkward, accuracy, fit, points, small

folder, data, device = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
rank = current_launch().rank
on = hpcdl.torch.device() if device == "cuda" else "cpu"
ROUTES = {
    "async": {"easgd.mode": "async"},
    "gradients": {},
    "rounds": {"easgd.mode": "rounds", "easgd.wire": "int4"},
    "overlapped": {"easgd.overlap": True, "easgd.wire": "int8"},
    "sync": {"easgd.mode": "sync"},
    "hierarchical": {"easgd.mode": "hierarchical", "easgd.wire": "int8"},
    "outer": {"easgd.mode": "async", "easgd.outer_lr": 1.0, "easgd.wire": "int4"},
    "tester": {"validation.tester": True},
}


def record(name, out=None, change=lambda model: None, **options):
    model, optimizer = small(Awkward, on)
    with torch.no_grad():
        model.first.weight += rank  # rank 0's weights are the ones that count
    change(model)
    frozen, facts = model.frozen.weight.clone(), {"seen": []}
    before = options.pop("before", lambda count, model: None)

    def watch(count):
        if count == 0:
            facts["adam_steps"] = int(optimizer.state[model.gain].get("step", 0))
            facts["noise"] = torch.rand(()).item()
        return before(count, model)

    try:
        run, facts["seen"] = fit(model, optimizer, folder / (out or name), before=watch, **options)
        facts |= {"summary": run.summary, "is_main": run.is_main}
    except hpcdl.HpcdlError as error:
        facts["error"] = f"{error.exit_status} {error}"
    state = b"".join(as_array(each).tobytes() for each in model.state_dict().values())
    facts |= {
        "state": hashlib.sha256(state).hexdigest(),
        "accuracy": float(accuracy(model.eval())["accuracy"]),
        "is_frozen": torch.equal(frozen, model.frozen.weight),
        "buffers": [model.calls.tolist(), model.has_run.item(), str(model.mask.tolist())],
    }
    (folder / f"{name}.{rank}.json").write_text(json.dumps(facts))


def refuse(model):
    raise hpcdl.UserError("the loop gives up")


def at(who, when, action):
    return lambda count, model: (rank, count) == (who, when) and action(model) and False


for name, keys in ROUTES.items():
    record(name, overrides=keys, validate=accuracy, epochs=6, num_workers=int(name == "async"))
    record(
        f"break-{name}",
        overrides=keys,
        validate=accuracy,
        epochs=99,
        after=lambda n: (rank, n) == (2, 5),
    )
record("again", "async", overrides=ROUTES["async"], validate=accuracy, epochs=6)
record("continue", before=lambda count, model: rank == 1 or count % 2)
for name in "async", "rounds", "gradients":
    spoil = at(2, 1, lambda model: model.gain.data.fill_(torch.nan))
    record(f"nan-{name}", before=spoil, epochs=99, overrides=ROUTES[name])
record("refusal", before=at(3, 4, refuse))

record("other-data", dataset=points(seed=int(rank == 3)))
record("other-length", dataset=points(203 + (rank == 2)))
record(
    "other-model", change=lambda model: rank == 1 and model.register_buffer("new", torch.ones(2))
)
record("other-frozen", change=lambda model: rank == 2 and model.frozen.reset_parameters())

hpcdl.state.LARGE = 1
stop = {"checkpoint.deadline_seconds": 1.5}
for name, keys in ("stopped", stop), ("same", stop), ("fewer", {"validation.tester": True}):
    options = {
        "overrides": keys,
        "validate": accuracy,
        "after": None if keys is stop else (9).__eq__,
    }
    record(name, "large", epochs=9999, **options)

config = {"model": {"name": "mlp", "options": {"frozen": True}}, "batch": {"size": 16}}
config["train"] = {"device": device, "epochs": 8}
sets = {split: data / split for split in ("valid", "test")}
hpcdl.train(config, data / "train", folder / "registered", **sets, quiet=True)
