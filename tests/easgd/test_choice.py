"""What "auto" chooses, and what it says of that."""

import math

import pytest
import torch
from torch import nn

import hpcdl
from hpcdl.config import load_config
from hpcdl.easgd.choice import Workload, choose
from hpcdl.easgd.equalising import Matrix
from hpcdl.torch.tensors import ModuleTensors
from hpcdl.torch.traits import traits_of

SMALL, WIDE = (Matrix(0, 64, 256),) * 4, (Matrix(0, 512, 512),) * 2
USUAL = Workload(8, 300, SMALL, 2e8, False, None, math.inf)
SHORT_STEPS = {"workers": 2, "steps": 1200, "matrices": WIDE, "is_native": True}


@pytest.mark.parametrize(
    ("keys", "facts", "mode", "wire", "words"),
    [
        ({}, {}, "rounds", "float32", "from scratch, for 300 steps"),
        ({}, {"link_gigabits": 0.1}, "rounds", "int4", "the link carries 0.1 Gbit/s"),
        ({}, {"link_gigabits": 25}, "rounds", "float32", "from scratch"),
        ({}, {"steps": 50}, "gradients", "float32", "only 50 steps"),
        ({}, {"steps": 50, "link_gigabits": 1}, "gradients", "int4", "steps, and the link"),
        ({}, {"workers": 1, "link_gigabits": 1}, "async", "float32", "one worker"),
        ({}, {"workers": 256}, "gradients", "float32", "more than"),
        ({}, {"caveat": "it is odd"}, "gradients", "float32", "it is odd"),
        ({}, {"matrices": SMALL[:1]}, "gradients", "float32", "few hidden matrices"),
        ({}, {"matrices": WIDE}, "gradients", "float32", "an outer step would take long"),
        ({}, {"matrices": WIDE, "link_gigabits": 1}, "rounds", "int4", "from scratch"),
        ({"easgd.wire": "int8"}, {"matrices": WIDE}, "rounds", "int8", "from scratch"),
        ({}, SHORT_STEPS, "async", "float32", "two workers"),
        ({}, SHORT_STEPS | {"workers": 3}, "gradients", "float32", "outer step"),
        ({"optimizer.name": "muon"}, {}, "gradients", "float32", "Muon"),
        ({"train.epochs": 4}, {}, "gradients", "float32", "overfit in more than 3 epochs"),
        ({"train.epochs": 30}, {"is_ctc": True}, "rounds", "float32", "from scratch"),
        ({"train.epochs": 31}, {"is_ctc": True}, "gradients", "float32", "more than 30 epochs"),
        ({"train.epochs": 50}, SHORT_STEPS, "async", "float32", "two workers"),
        ({"batch.total": 64}, {"link_gigabits": 1}, "gradients", "float32", "batch.total"),
        ({"train.repeatable": True}, {"link_gigabits": 1}, "rounds", "float32", "from scratch"),
        ({"easgd.alpha": 0.1}, {}, "async", "float32", "easgd.alpha"),
        ({"easgd.tau": 50}, {"steps": 50}, "rounds", "float32", "easgd.tau"),
        ({"easgd.outer_lr": 1}, {"steps": 50}, "rounds", "float32", "outer optimiser"),
        ({"easgd.mode": "sync"}, {"link_gigabits": 1}, "sync", "int8", "the link"),
        ({"easgd.mode": "rounds"}, {"caveat": "it is odd"}, "rounds", "float32", ""),
    ],
)
def test_the_choice_follows_the_run(keys, facts, mode, wire, words):
    choice = choose(load_config({}, {"train.epochs": 3} | keys), USUAL._replace(**facts))
    assert (choice.mode, choice.wire) == (mode, wire) and words in choice.reason


def test_a_total_batch_is_refused_where_it_could_not_hold():
    with pytest.raises(hpcdl.UserError, match=r"batch.total needs"):
        choose(load_config({}, {"batch.total": 64, "easgd.mode": "async"}), USUAL)


def trained(model):
    x = torch.randn(64, 32)
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        (model[1:](x) - 30 * x[:, :1]).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, optimizers: None, None),
        (lambda model, optimizers: nn.init.orthogonal_(model[1].weight), None),
        (lambda model, optimizers: nn.init.zeros_(model[2].weight), None),
        (lambda model, optimizers: trained(model), "pretrained"),
        (lambda model, optimizers: model[1].requires_grad_(False), "frozen"),
        (lambda model, optimizers: model.bfloat16(), "float32"),
        (lambda model, optimizers: setattr(model[0], "sparse", True), "sparse"),
        (lambda model, optimizers: model.append(nn.Embedding(999, 32)), "embeddings"),
        (lambda model, optimizers: optimizers.append(hpcdl.torch.Muon(model)), "Muon"),
        (lambda model, optimizers: torch.optim.lr_scheduler.StepLR(optimizers[0], 1), None),
    ],
)
def test_a_module_shows_what_sets_it_apart(change, words):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 64), nn.Linear(64, 32))
    change(model, optimizers := [torch.optim.AdamW(model.parameters())])
    caveat = traits_of(ModuleTensors(model), optimizers).caveat
    assert words in caveat if words else caveat is None


def test_each_token_of_a_sample_counts_as_a_pass():
    tensors = ModuleTensors(nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8, bias=False)))
    samples = None, ({"ids": torch.zeros(9).long(), "mask": [1] * 12}, torch.zeros(99))
    assert [traits_of(tensors, sample=each).least_flops for each in samples] == [384, 12 * 384]
