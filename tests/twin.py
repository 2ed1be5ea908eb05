"""A PyTorch module with the layers and weights of an hpcdl architecture, in float64."""

import math

import torch
from torch import nn

ACTIVATIONS = {
    "linear": nn.Identity(),
    "relu": nn.ReLU(),
    "leaky": nn.LeakyReLU(0.1),
    "tanh": nn.Tanh(),
    "logistic": nn.Sigmoid(),
}


class LastAxisNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(x.shape)


class Connected(nn.Linear):
    def __init__(self, layer):
        size, batchnorm = layer.output_shape[0], layer.options.batchnorm
        super().__init__(math.prod(layer.input_shape), size, bias=not batchnorm)
        self.norm = LastAxisNorm(size) if batchnorm else nn.Identity()
        self.activation = ACTIVATIONS[layer.options.activation]

    def forward(self, x):
        return self.activation(self.norm(super().forward(x.flatten(1))))


class BatchNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm = LastAxisNorm(layer.input_shape[-1])
        self.activation = ACTIVATIONS[layer.options.activation]

    def forward(self, x):
        return self.activation(self.norm(x))


def twin_of(architecture, state):
    modules = [globals()[type(layer).__name__](layer) for layer in architecture.layers]
    twin = nn.Sequential(*modules).double()
    tensors = {name: torch.tensor(architecture.view(state, name)) for name in architecture.tensors}
    missing, unexpected = twin.load_state_dict(tensors, strict=False)
    assert not unexpected
    assert all(name.endswith("num_batches_tracked") for name in missing)
    return twin
