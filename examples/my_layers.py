"""Two layers of your own. Give `--plugin my_layers.py`, and use `type = "sine"` in a config."""

import numpy as np

import hpcdl


@hpcdl.register_layer("sine")
class Sine(hpcdl.Layer):
    """y = sin(gain x), with a gain to learn for each feature."""

    needs_numpy = True  # it computes on the arrays itself, so it runs on the CPU only

    class Options(hpcdl.Settings, frozen=True):
        start: float = 1.0

    def __init__(self, options, slot):
        super().__init__(options, slot)
        self.gain = self.add(
            "gain", slot.input_shape, lambda random, shape: np.full(shape, options.start)
        )

    def forward(self, x, y, batch):
        np.sin(self.gain.value * x, out=y)

    def backward(self, x, y, dy, dx, batch):
        dy *= np.cos(self.gain.value * x)
        self.gain.gradient[...] = (dy * x).sum(axis=0)
        if dx is not None:
            dx[...] = dy * self.gain.value


@hpcdl.register_layer("residual")
class Residual(hpcdl.Chain):
    """y = x + f(x). It uses only the backend's ops, so it also runs on a GPU."""

    def __init__(self, options, slot):
        linear = {"type": "connected", "size": slot.input_shape[-1], "batchnorm": True}
        super().__init__(options, slot, [linear | {"activation": "relu"}, linear])

    def forward(self, x, y, batch):
        super().forward(x, y, batch)
        self.ops.add(y, x)

    def backward(self, x, y, dy, dx, batch):
        super().backward(x, y, dy, dx, batch)
        if dx is not None:
            self.ops.add(dx, dy)
