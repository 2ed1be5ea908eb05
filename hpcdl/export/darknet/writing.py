"""A folded model as Darknet's .cfg, .weights and .names, in sections that every fork has."""

import math
from typing import Any, NamedTuple

import numpy as np

from hpcdl.checkpoint.model import Model
from hpcdl.config import SettingError
from hpcdl.data.preprocessing import ImageSettings
from hpcdl.export.darknet.cfg import DIVISOR, section_text
from hpcdl.export.darknet.sections import image_of
from hpcdl.export.darknet.weights import weights_file
from hpcdl.export.folding import Tensors, gain_and_offset, scaled
from hpcdl.export.layout import channels_first
from hpcdl.native.backends.base import HostArray, Shape
from hpcdl.native.layers.base import Layer, Slot
from hpcdl.native.layers.batchnorm import BatchNorm
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.conv import Conv2d
from hpcdl.native.layers.pool import AveragePool, MaxPool
from hpcdl.native.layers.simple import Dropout, Flatten
from hpcdl.native.stored import layers_of

ADVICE = "Use --format onnx."
WIDEST_DIAGONAL = 8192


def darknet_files(
    model: Model, divisor: float | None = None, old_header: bool = False
) -> dict[str, bytes]:
    """Returns the files by suffix. The network takes the imported inputs divided by `divisor`."""
    schema, scaling = model.spec.schema, model.spec.input_scaling
    if schema.kind != "samples" or schema.shape[3:]:
        rows = f"{schema.kind} of shape {list(schema.shape)}"
        raise SettingError("the model", f"takes {rows}, not vectors or images. {ADVICE}")
    if schema.offsets or schema.target_offsets or schema.gaps:
        raise SettingError("the model", f"has offsets or missing inputs, unlike Darknet. {ADVICE}")
    if scaling.clip:
        raise SettingError("data.clip", f"is set, and Darknet cannot clip inputs. {ADVICE}")
    # Darknet loads pictures as 0 to 1.
    divisor = divisor or (255 if isinstance(schema.preprocessing, ImageSettings) else 1)
    height, width, channels = image_of(schema.shape)
    net = {"batch": 1, "height": height, "width": width, "channels": channels}
    writer = _Writer(schema.shape, net | {"inputs": math.prod(schema.shape), DIVISOR: divisor})
    deviation = scaling.deviation.astype(np.float64)
    writer.rescale(schema.shape, divisor / deviation, -scaling.mean / deviation)
    for layer in layers_of(model):
        writer.add(layer)
    writer.finish(model)

    sections = writer.sections
    arrays = (
        each.tensors[name] for each in sections if each.tensors for name in ("bias", "weight")
    )
    files = {
        ".cfg": "\n".join(section_text(each.name, each.options) for each in sections).encode(),
        ".weights": weights_file(arrays, model.samples, old_header),
    }
    if schema.classes:
        lines = (" ".join(name.splitlines()) + "\n" for name in schema.classes)
        files[".names"] = "".join(lines).encode(errors="replace")
    return files


class _Section(NamedTuple):
    name: str
    options: dict[str, Any]
    tensors: Tensors  # in Darknet's order


class _Writer:
    """Builds the sections of a Darknet network.

    Darknet has no layer for gain * x + offset, which is what input normalisation and a separate
    batchnorm compute. That scaling stays pending until a connected layer can absorb it. If none
    does, it becomes a layer with a diagonal weight.
    """

    _gain: HostArray
    _offset: HostArray

    def __init__(self, shape: Shape, net: dict[str, Any]) -> None:
        self.sections = [_Section("net", net, {})]
        self._start(image_of(shape))

    def rescale(self, shape: Shape, gain: HostArray, offset: HostArray) -> None:
        gain, offset = (np.broadcast_to(each, shape).ravel() for each in (gain, offset))
        self._gain, self._offset = gain * self._gain, gain * self._offset + offset

    def add(self, layer: Layer) -> None:
        kind, options, slot = type(layer), layer.options, layer.slot
        if kind is Connected:
            self._connected(layer.values(), options.activation)
        elif kind is BatchNorm:
            self.rescale(slot.input_shape, *gain_and_offset(layer.values()))
            if options.activation != "linear":
                self._flush(slot, options.activation)
        elif kind is Dropout:
            if self.sections[1:]:  # Darknet and OpenCV both need a layer before it
                self.sections.append(_Section("dropout", {"probability": options.rate}, {}))
        elif kind is Conv2d or (kind in (MaxPool, AveragePool) and slot.input_shape[2:]):
            self._flush(slot)
            (self._conv if kind is Conv2d else self._pool)(layer)
            self._start(layer.output_shape)
        elif kind is not Flatten:
            name = "pooling along one axis" if isinstance(layer, MaxPool) else kind.__name__
            raise SettingError(slot.key, f"is a {name}, which Darknet does not support. {ADVICE}")

    def finish(self, model: Model) -> None:
        schema, targets = model.spec.schema, model.spec.target_scaling
        if schema.task in ("multilabel", "segment"):
            raise SettingError(
                "layers",
                f"are for the task {schema.task}, which Darknet does not support. {ADVICE}",
            )
        slot = Slot("the last layer", (model.spec.task().outputs,), outputs=0)
        self._flush(slot)
        last = self.sections[-1]
        if schema.task == "classify":
            self.sections.append(_Section("softmax", {"groups": 1}, {}))
        elif last.options.get("activation") == "linear" and last.name == "connected":
            last.tensors.update(scaled(last.tensors, targets.deviation, targets.mean))
        else:
            self.rescale(slot.input_shape, targets.deviation, targets.mean)
            self._flush(slot)

    def _start(self, image: Shape) -> None:
        """Notes the shape of a new section's output, which has no scaling pending."""
        self._image = image
        self._gain, self._offset = np.ones(math.prod(image)), np.zeros(math.prod(image))

    def _flush(self, slot: Slot, activation: str = "linear") -> None:
        """Writes the pending scaling as a section of its own."""
        if activation == "linear" and (self._gain == 1).all() and not self._offset.any():
            return
        gain, offset = (each.reshape(-1, self._image[2]) for each in (self._gain, self._offset))
        if slot.input_shape[1:] and (gain == gain[0]).all() and (offset == offset[0]).all():
            self._convolutional(np.diag(gain[0])[:, None, None], offset[0], 1, 0, activation)
            self._start(self._image)
        elif not slot.input_shape[1:] and gain.size <= WIDEST_DIAGONAL:
            self._connected({"weight": np.eye(gain.size), "bias": np.zeros(gain.size)}, activation)
        else:
            raise slot.refusal(
                f"needs each pixel scaled separately, which Darknet cannot do. {ADVICE}"
            )

    def _connected(self, tensors: Tensors, activation: str) -> None:
        weight = channels_first(tensors["weight"] * self._gain, self._image)
        tensors = {"bias": tensors["bias"] + tensors["weight"] @ self._offset, "weight": weight}
        options = {"output": len(weight), "activation": activation}
        self.sections.append(_Section("connected", options, tensors))
        self._start((1, 1, len(weight)))

    def _conv(self, layer: Any) -> None:
        # Darknet pads both ends alike, so an even kernel grows by zeros in front.
        grown = (layer.back - layer.front, 0)
        weight = np.pad(layer.weight.value, [(0, 0), grown, grown, (0, 0)])
        bias, activation = layer.values()["bias"], layer.options.activation
        self._convolutional(weight, bias, layer.stride, layer.back, activation)

    def _pool(self, layer: Any) -> None:
        (size, width), channels = layer.kernel, layer.channels
        if not layer.takes_maximum and layer.kernel == layer.sides:
            self.sections.append(_Section("avgpool", {}, {}))
        elif not layer.takes_maximum:  # only some forks have [local_avgpool]
            weight = np.eye(channels)[:, None, None] * np.full((size, size, 1), size**-2.0)
            self._convolutional(weight, np.zeros(channels), layer.stride, 0, "linear")
        elif size == width:
            options = {"size": size, "stride": layer.stride, "padding": 0}
            self.sections.append(_Section("maxpool", options, {}))
        else:
            raise layer.slot.refusal(f"has a window that is not square, unlike Darknet's. {ADVICE}")

    def _convolutional(
        self, weight: HostArray, bias: HostArray, stride: int, padding: int, activation: str
    ) -> None:
        options = {"filters": len(weight), "size": weight.shape[1], "stride": stride}
        tensors = {"bias": bias, "weight": np.moveaxis(weight, -1, 1)}
        rest = {"padding": padding, "activation": activation}
        self.sections.append(_Section("convolutional", options | rest, tensors))
