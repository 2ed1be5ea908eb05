"""A script's checkpoint of version 6 must keep resuming. Never change these files."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.optim.swa_utils import AveragedModel

import hpcdl.torch
from tests.support import ROOT

STORED = ROOT / "tests/fixtures/v6"


class Losses(list):
    def state_dict(self):
        return {"losses": [*self]}

    def load_state_dict(self, state):
        self[:] = state["losses"]


def script(out, after_step=lambda run: None):
    """The sample is of this script, stopped after about 10 of its 24 steps."""
    model = nn.Sequential(nn.Linear(8, 8, bias=False).requires_grad_(False), nn.Linear(8, 3))
    model[0].weight.data = torch.eye(8) + torch.arange(8) / 64
    nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
    optimizer, losses = torch.optim.Adam(model[1].parameters(), 0.1), Losses()
    scheduler, average = LinearLR(optimizer, 1.0, 0.1, 24), AveragedModel(model)
    data = torch.utils.data.TensorDataset(torch.eye(8).repeat(5, 1), torch.arange(40) % 8 % 3)
    options = {"steps": 24, "out": out, "keep": {"losses": losses}, "quiet": True}
    with hpcdl.torch.elastic(model, optimizer, data, 10, **options) as run:
        for x, y in run:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad(), loss.backward(), optimizer.step(), scheduler.step()
            average.update_parameters(model), losses.append(loss.item()), after_step(run)
    return {"losses": [*losses], "average": average.module[1].bias.tolist()}


def test_a_stored_script_resumes_to_the_result_of_an_uninterrupted_one(tmp_path):
    run, steps = shutil.copytree(STORED / "stopped-script", tmp_path / "run"), []
    frozen = hpcdl.torch.load(max((run / "checkpoints").glob("*[0-9].h5")))["0.weight"]
    assert torch.equal(frozen, torch.eye(8) + torch.arange(8) / 64)
    result = script(run, lambda run: steps.append(run.step))
    assert 5 < len(steps) < 20
    for name, expected in json.loads((STORED / "uninterrupted.json").read_text()).items():
        assert result[name] == pytest.approx(expected, rel=1e-3, abs=1e-5)
