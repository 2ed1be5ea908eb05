"""What convolution and pooling share: a kernel that slides over an image, a signal or time."""

from typing import Any, Literal, TypeAlias

from hpcdl.native.backends.base import HostArray, Padding, Shape, Window
from hpcdl.native.backends.reference.functions import shortened_lengths
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot, Steps

Along: TypeAlias = Literal["input", "time"]


class Sliding(Layer):
    """Inputs are [length][channels] or [height][width][channels]; one channel may be left out.

    Along time, a step's features are the channels. The array is then one image, whose rows are
    the steps and whose columns are the lanes.
    """

    def __init__(
        self,
        options: Any,
        slot: Slot,
        dimensions: int,
        along: Along | None,
        kernel: int | None,
        stride: int | None,
        padding: int | Literal["same"] = 0,
    ) -> None:
        """`kernel` defaults to the whole input, and `stride` to the kernel's size."""
        super().__init__(options, slot)
        by_default = "time" if slot.kind == "utterances" and dimensions == 1 else "input"
        self.along_time = (along or by_default) == "time"
        self.sides, self.channels = self._sides_and_channels(dimensions, kernel)
        self.kernel = (kernel,) * dimensions if kernel else self.sides
        self.stride = stride or kernel or 1
        # "same" pads the front equally at any length, so a batch's padding changes no result.
        self.front = (self.kernel[0] - 1) // 2 if padding == "same" else padding
        self.back = self.kernel[0] // 2 if padding == "same" else padding
        # An output's side is (the input's + added) // stride.
        lost = [1 if padding == "same" else side - 2 * self.front for side in self.kernel]
        self.added = [self.stride - each for each in lost]
        sides = zip(self.sides, self.added, strict=False)
        self.output_sides = tuple((side + added) // self.stride for side, added in sides)
        if any(side < 1 for side in self.output_sides):
            raise slot.refusal(
                "has a window larger than its input. Remove it, or use larger inputs."
            )

    def _sides_and_channels(self, dimensions: int, kernel: int | None) -> tuple[Shape, int]:
        slot, shape = self.slot, self.input_shape
        if not self.along_time:
            if len(shape) not in (dimensions, dimensions + 1):
                raise slot.refusal(
                    f"needs an input of {dimensions} axes, or one more for channels."
                )
            return shape[:dimensions], (*shape, 1)[dimensions]
        if slot.kind == "samples" or len(shape) != 1 or dimensions != 1 or not kernel:
            raise slot.refusal("slides along time, so it needs a size and sequences of vectors.")
        return (), shape[0]

    def allocate(self, capacity: Capacity) -> None:
        if self.along_time:
            self._lengths = self.ops.zeros((capacity.lanes,), "int32")
        padding = Padding(self._lengths, capacity.steps) if self.along_time else None
        self.largest_window = self.window(Pass(False, capacity.rows, None, padding))

    def output_steps(self, steps: Steps) -> Steps:
        if not self.along_time:
            return steps
        shortened: HostArray = shortened_lengths(steps, self.added[0], self.stride)
        return int(shortened) if isinstance(steps, int) else shortened

    def output_pass(self, batch: Pass) -> Pass:
        if not (self.along_time and batch.padding):
            return batch
        steps = self.output_steps(batch.padding.steps)
        return batch._replace(
            rows=steps * len(self._lengths), padding=Padding(self._lengths, steps)
        )

    def shorten_lanes(self, batch: Pass) -> None:
        """Computes the output's lengths. Each forward pass must call it for `output_pass`."""
        if self.along_time and batch.padding:
            self.ops.shorten(batch.padding.lengths, self._lengths, self.added[0], self.stride)

    def window(self, batch: Pass) -> Window:
        kernel, stride, front = self.kernel, self.stride, self.front
        if self.along_time and batch.padding:
            steps, lanes = batch.padding.steps, len(self._lengths)
            moves = kernel[0], 1, stride, 1, front, 0
            return Window(1, steps, lanes, self.channels, *moves, self.output_steps(steps), lanes)
        if len(kernel) == 1:
            moves = 1, kernel[0], 1, stride, 0, front
            return Window(
                batch.rows, 1, self.sides[0], self.channels, *moves, 1, *self.output_sides
            )
        (height, width), moves = self.sides, (kernel[0], kernel[1], stride, stride, front, front)
        return Window(batch.rows, height, width, self.channels, *moves, *self.output_sides)
