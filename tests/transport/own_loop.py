"""A PyTorch loop that exchanges through hpcdl, with none of its layers, config or data."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import torch

from hpcdl.backends import host_backend
from hpcdl.data.plans import SamplePlan
from hpcdl.easgd.actions import Broadcast, Send
from hpcdl.easgd.centre import Centre, Elastic
from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.membership import Membership
from hpcdl.easgd.scheduler import Scheduler
from hpcdl.easgd.scoring import Scoring
from hpcdl.easgd.server import Server
from hpcdl.easgd.worker import Step, Worker
from hpcdl.mpi.launcher import current_launch
from hpcdl.mpi.world import World
from hpcdl.state import StateLayout
from hpcdl.transport.server import MpiTransport
from hpcdl.transport.worker import WorkerClient

world, ops = World(current_launch()), host_backend()
tree, layout = world.tree(2), StateLayout.of({"weight": (1, 3)}, {})
codec, state = Float32Codec(ops, layout.size, layout.parameter_size), ops.zeros((layout.size,))

if world.rank == 0:
    scheduler = Scheduler(Ledger(SamplePlan(64, 12, 8, 0), 60, 2, None), Membership([1, 2], None))
    centre = Centre(state, codec, 2, Elastic(codec, 0.5))
    server = Server(centre, scheduler, Scoring({}, 1, None, None))
    transport, actions = MpiTransport(world, tree, layout.size), server.start()
    while True:
        for action in actions:
            if isinstance(action, Send):
                transport.send(action.rank, action.order, action.payload)
            elif isinstance(action, Broadcast):
                transport.broadcast(action.order, action.payload)
        if server.done:
            break
        assert transport.wait(60, None)
        actions = server.handle(*transport.receive(), 0.0)
    transport.dismiss({1, 2}, None)
    weight = layout.view(centre.state, "weight").tolist()
    print(json.dumps({"samples": server.samples, "exchanges": server.exchanges, "weight": weight}))
else:
    x = torch.tensor(np.random.default_rng(0).normal(size=(8, 8, 3)), dtype=torch.float32)
    y, model = x @ torch.tensor([[1.0], [-2], [3]]), torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.from_numpy(layout.view(state, "weight"))
    learner = SimpleNamespace(ops=ops, state=state, parameter_size=layout.parameter_size)
    worker = Worker(world.rank, learner, 0.5, codec, state.copy())
    with closing(WorkerClient(world, tree, worker, 0, repeatable=False)) as client:
        for lease in client:
            steps = []
            for index in range(lease.start, lease.stop):
                worker.between_steps()
                loss = (model(x[index]) - y[index]).square().mean()
                model.weight.data -= 0.1 * torch.autograd.grad(loss, model.weight)[0]
                steps.append(Step(8, loss.item(), 0.1))
            worker.trained(lease, steps)
