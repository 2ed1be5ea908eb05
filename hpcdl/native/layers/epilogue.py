"""What follows a layer's product: a bias or a batchnorm, fused with the activation."""

from hpcdl.native.backends.base import Activation, Array, NormArrays
from hpcdl.native.layers.base import Layer, Pass, constant, uniform


class Normaliser:
    """A layer's batchnorm over `width` columns, with its activation."""

    def __init__(self, layer: Layer, width: int, activation: Activation) -> None:
        self._layer, self._width, self._activation = layer, width, activation
        self._scale = layer.add("norm.weight", (width,), constant(1))
        self._shift = layer.add("norm.bias", (width,), constant(0))
        self._mean = layer.add("norm.running_mean", (width,), constant(0), trainable=False)
        self._variance = layer.add("norm.running_var", (width,), constant(1), trainable=False)

    def allocate(self) -> None:
        zeros = self._layer.ops.zeros
        self.arrays = NormArrays(
            scale=self._scale.value,
            shift=self._shift.value,
            running_mean=self._mean.value,
            running_variance=self._variance.value,
            mean=zeros((self._width,)),
            inverse_deviation=zeros((self._width,)),
            scale_gradient=self._scale.gradient,
            shift_gradient=self._shift.gradient,
        )

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self._layer.ops.batchnorm_forward(
            x, y, self.arrays, self._activation, batch.training, batch.padding
        )

    def backward(self, delta: Array, x: Array, y: Array, batch: Pass) -> None:
        self._layer.ops.batchnorm_backward(
            delta, x, y, self.arrays, self._activation, batch.padding
        )


class Epilogue:
    """Finishes a layer's product. All its arrays are matrices of `width` columns."""

    def __init__(
        self, layer: Layer, width: int, fan_in: int, batchnorm: bool, activation: Activation
    ) -> None:
        self._layer, self._width, self._activation = layer, width, activation
        self.norm = Normaliser(layer, width, activation) if batchnorm else None
        if not batchnorm:  # a batchnorm would cancel the bias
            self._bias = layer.add("bias", (width,), uniform(fan_in))

    def allocate(self, rows: int) -> None:
        if self.norm:
            self.norm.allocate()
            self.products = self._layer.ops.zeros((rows, self._width), self._layer.activation_dtype)

    def product(self, y: Array) -> Array:
        """Returns the array to which the layer should write its product."""
        return self.products[: len(y)] if self.norm else y

    def forward(self, y: Array, batch: Pass) -> None:
        if self.norm:
            self.norm.forward(self.product(y), y, batch)
        else:
            self._layer.ops.bias_forward(y, self._bias.value, self._activation)

    def backward(self, y: Array, delta: Array, batch: Pass) -> None:
        """Turns `delta` from the gradient at `y` into that at the product."""
        if self.norm:
            self.norm.backward(delta, self.product(y), y, batch)
        else:
            self._layer.ops.bias_backward(delta, y, self._bias.gradient, self._activation)
