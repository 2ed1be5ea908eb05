"""A PyTorch module with the layers and weights of an hpcdl architecture, in float64.

It has no padding and no masks. Each layer maps a list of lanes to a list of lanes, and a lane
holds just its real steps. Separate samples are the steps of one lane.

Its weights have hpcdl's layout, or with `exported` PyTorch's own, as in an npz export.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from hpcdl.native.backends.reference import ReferenceBackend

ACTIVATIONS = {
    "linear": nn.Identity(),
    "relu": nn.ReLU(),
    "leaky": nn.LeakyReLU(0.1),
    "tanh": nn.Tanh(),
    "logistic": nn.Sigmoid(),
}


class TwinLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.channels_first = False  # how PyTorch would hold its input
        self.layer, self.options = layer, layer.options
        if "norm.weight" in layer.tensors:
            self.norm = nn.BatchNorm1d(layer.output_shape[-1])
        for name, tensor in layer.tensors.items():
            if "." not in name:
                self.register_parameter(name, nn.Parameter(torch.empty(tensor.shape)))

    def flat(self, x):
        return (x.movedim(-1, 1) if self.channels_first else x).flatten(1)

    def forward(self, lanes, batch):
        lanes = [self.lane(x, index, batch) for index, x in enumerate(lanes)]
        y = torch.cat(lanes)
        if "bias" in self.layer.tensors:
            y = y + self.bias
        if hasattr(self, "norm"):
            y = self.norm(y.reshape(-1, y.shape[-1])).reshape(y.shape)
        return ACTIVATIONS[getattr(self.options, "activation", "linear")](y)


class BatchNorm(TwinLayer):
    def lane(self, x, index, batch):
        return x


class Flatten(TwinLayer):
    def lane(self, x, index, batch):
        return self.flat(x)


class Connected(TwinLayer):
    def lane(self, x, index, batch):
        return functional.linear(self.flat(x), self.weight)


class Dropout(TwinLayer):
    def lane(self, x, index, batch):
        if not self.training:
            return x
        width = 1 if batch.lengths is None else len(batch.lengths)
        mask, key = np.ones((len(x), width, *x.shape[1:])), np.array([batch.key])
        ReferenceBackend().dropout(mask, mask, key, self.layer.salt, self.options.rate)
        return x * torch.tensor(mask[:, index])


class Sliding(TwinLayer):
    def lane(self, x, index, batch):
        axes = len(self.layer.kernel)
        x = (
            x[None]
            if self.layer.along_time
            else x.reshape(*x.shape[: 1 + axes], self.layer.channels)
        )
        if self.layer.along_time and not x.shape[1]:
            return x.new_zeros((0, *self.layer.output_shape))
        y = self.slide(x.movedim(-1, 1), axes).movedim(1, -1)
        return y[0] if self.layer.along_time else y


class Conv2d(Sliding):
    filter_axis = -1  # where a filter has its channels

    def slide(self, x, axes):
        size, padding = self.options.size, self.options.padding
        sides = ((size - 1) // 2, size // 2) if padding == "same" else (padding, padding)
        convolve = getattr(functional, f"conv{axes}d")
        weight = self.weight.movedim(self.filter_axis, 1)
        return convolve(functional.pad(x, sides * axes), weight, stride=self.options.stride)


class MaxPool(Sliding):
    function = "max_pool"

    def slide(self, x, axes):
        pool = getattr(functional, f"{self.function}{axes}d")
        return pool(x, self.options.size or x.shape[2:], self.options.stride)


class AveragePool(MaxPool):
    function = "avg_pool"


Conv1d = Conv2d


class Lstm(TwinLayer):
    def __init__(self, layer):
        super().__init__(layer)
        options, self.states = layer.options, {}
        self.template = [  # in a list, so that its own parameters are not the twin's
            nn.LSTM(
                math.prod(layer.input_shape),
                options.size,
                options.levels,
                bidirectional=options.bidirectional,
            ).double()
        ]

    def lane(self, x, index, batch):
        if batch.reset is None or batch.reset[index]:
            self.states[index] = None
        if not len(x):
            return x.new_zeros((0, *self.layer.output_shape))
        arguments = self.flat(x), self.states[index]
        y, state = torch.func.functional_call(
            self.template[0], dict(self.named_parameters()), arguments
        )
        self.states[index] = tuple(each.detach().clone() for each in state)
        for each in self.states[index] if self.options.bidirectional else ():
            each[1::2] = 0
        return y


def twins_of(layers):
    return [globals()[type(layer).__name__](layer) for layer in layers]


def through(modules, lanes, batch):
    for module in modules:
        lengths = [module.layer.output_steps(len(lane)) for lane in lanes]
        lanes = module(lanes, batch).split(lengths)
    return lanes


def as_exported(modules, channels_first):
    """Gives them PyTorch's layout. Returns whether their output has its channels first."""
    for module in modules:
        module.channels_first = channels_first
        if isinstance(module, Conv2d):
            module.weight, module.filter_axis = nn.Parameter(module.weight.movedim(-1, 1)), 1
        if isinstance(module, Residual):
            as_exported(module.projection, channels_first)
            channels_first = as_exported(module.body, channels_first)
        elif not isinstance(module, Dropout | BatchNorm):
            channels_first = isinstance(module, Sliding)
    return channels_first


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.body = layer, nn.ModuleList(twins_of(layer.body.layers))
        self.projection = nn.ModuleList(
            twins_of(layer.projection.layers if layer.projection else ())
        )

    def forward(self, lanes, batch):
        body, shortcut = (torch.cat(through(each, lanes, batch)) for each in self.children())
        return ACTIVATIONS[self.layer.options.activation](body + shortcut)


class Twin(nn.ModuleList):
    def __init__(self, architecture, state):
        super().__init__(twins_of(architecture.layers))
        self.double()
        tensors = {
            name: torch.tensor(architecture.layout.view(state, name))
            for name in architecture.tensors
        }
        missing, unexpected = self.load_state_dict(tensors, strict=False)
        assert not unexpected
        assert all(name.endswith("num_batches_tracked") for name in missing)

    @classmethod
    def exported(cls, architecture, arrays):
        as_exported(twin := cls(architecture, architecture.initial_state(seed=0)), False)
        twin.load_state_dict({name: torch.tensor(values) for name, values in arrays.items()})
        return twin

    def forward(self, batch):
        """Each lane's outputs."""
        return through(self, unpadded(batch, batch.x.astype(float)), batch)

    def loss(self, batch, schema, class_weights=()):
        lanes = self(batch)
        if schema.task == "transcribe":
            lanes = lanes[: len(batch.texts)]
            scores = nn.utils.rnn.pad_sequence(lanes).log_softmax(2)
            labels = torch.tensor([1 + schema.classes.index(c) for c in "".join(batch.texts)])
            return functional.ctc_loss(
                scores, labels, list(map(len, lanes)), list(map(len, batch.texts))
            )
        outputs, y = torch.cat(lanes), torch.cat(unpadded(batch, batch.y))
        if schema.task == "regress":
            return functional.mse_loss(outputs, y)
        weights = torch.tensor(class_weights).double() if class_weights else None
        return functional.cross_entropy(outputs, y.long(), weights, ignore_index=-1)


def unpadded(batch, rows):
    if batch.lengths is None:
        return [torch.tensor(rows)]
    width = len(batch.lengths)
    return [torch.tensor(rows[lane::width][:length]) for lane, length in enumerate(batch.lengths)]
