"""A module's side of an exchange, against NumPy."""

from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
import torch

from hpcdl.easgd.equalising import Equaliser, Matrix
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.torch.replica import StagedReplica, replica_of
from hpcdl.torch.tensors import ModuleTensors
from tests.torch.models import HUGE, Awkward, small


class Streams:
    """Stands in for torch.cuda, so that the staged copies run on a CPU too. It orders nothing."""

    def __init__(self, *_, **__):
        self.Stream = self.Event = self.current_stream = Streams
        self.record = self.wait_event = self.synchronize = lambda *_: None
        self.query, self.stream = lambda: True, nullcontext


@pytest.fixture(params=["as it is placed", "staged"])
def replica(request, device, monkeypatch):
    monkeypatch.setattr("hpcdl.torch.replica.PIECE", 37)
    tensors = ModuleTensors(small(Awkward, device)[0])
    tensors.module.narrow.float()
    outbox = np.zeros(tensors.layout.size, np.float32)
    with ExitStack() as cleanup:
        if request.param == "staged" and device.type == "cpu":
            yield StagedReplica(tensors, outbox, Streams()), tensors
        else:
            yield replica_of(tensors, outbox, cleanup), tensors


def like(tensors, random):
    state = tensors.state()
    for name in tensors.parameter_names:
        view = tensors.layout.view(state, name)
        view[...] = random.normal(size=view.shape)
    return state


def downloaded(replica):
    replica.download()
    return replica.downloaded().copy()


def test_each_move_is_that_of_the_flat_state(replica, random):
    replica, tensors = replica
    state, move, centre = (like(tensors, random) for _ in range(3))
    split, frozen = tensors.layout.parameter_size, tensors.module.frozen.weight.clone()
    replica.load(state)
    replica.subtract(move)
    state[:split] -= move[:split]
    np.testing.assert_array_equal(downloaded(replica), state)

    share = replica.move_towards(centre, 0.25).copy()
    np.testing.assert_array_equal(share[:split], 0.25 * (centre - state)[:split])
    np.testing.assert_array_equal(share[split:], state[split:])
    state[:split] += share[:split]
    np.testing.assert_array_equal(downloaded(replica), state)
    assert torch.equal(tensors.module.frozen.weight, frozen)
    assert tensors.layout.values(state, "calls").tolist() == [HUGE, -3]
    assert not {"frozen.weight", "second.weight", "cache"} & tensors.layout.tensors.keys()


def test_a_change_is_equalised_as_on_the_host(replica, random):
    matrices = Matrix(0, 9, 30), Matrix(272, 20, 6), Matrix(400, 4, 4)
    change = np.append(random.normal(size=400), np.zeros(16)).astype(np.float32)
    Equaliser(ReferenceBackend())(expected := change.copy(), matrices)
    replica[0].equalise(change, matrices)
    np.testing.assert_allclose(change, expected, atol=1e-4)


def test_a_snapshot_is_shown_and_the_weights_come_back(replica, random):
    replica, tensors = replica
    own, snapshot = downloaded(replica), like(tensors, random)
    tensors.module.norm.eval()
    replica.hold(snapshot)
    for _ in range(2):
        with replica.showing():
            np.testing.assert_array_equal(tensors.state(), snapshot)
            assert not tensors.module.dropout.training
    np.testing.assert_array_equal(downloaded(replica), own)
    assert tensors.module.dropout.training and not tensors.module.norm.training


def test_a_download_has_the_steps_before_it_and_none_after(device):
    model = torch.nn.Linear(2048, 2048, bias=False).to(device).requires_grad_()
    tensors, weight = ModuleTensors(model), model.weight.data
    with ExitStack() as cleanup:
        replica = replica_of(tensors, np.zeros(weight.numel(), np.float32), cleanup)
        for value in 1, 2, 3:
            for _ in range(200 if device.type == "cuda" else 0):  # a queue for the copy to overtake
                weight @ weight
            weight.fill_(value)
            replica.download()
            weight.fill_(-1)
            assert (replica.downloaded() == value).all()
