"""Takes batches from the host into a network."""

from hpcdl.data.batchers import Batch
from hpcdl.nn.network import Network


class Inlet:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._inputs = network.ops.mirror(network.inputs)
        self._control = network.ops.mirror(network.control)

    def send(self, batch: Batch) -> int:
        """Queues the copies, and returns how many rows the network should take."""
        network, rows = self._network, len(batch.x)
        self._control.wait()  # it is uploaded last, so the inputs' memory is free as well
        self._inputs.host[:rows] = batch.x
        self._inputs.upload(rows)
        control, (lanes, most_steps, _) = self._control.host, network.capacity
        control[0] = batch.key
        if batch.lengths is not None:
            control[1 : 1 + lanes] = batch.lengths
            control[1 + lanes :] = True if batch.reset is None else batch.reset
            steps = network.ops.padded_steps(max(rows // lanes, network.least_steps))
            rows = lanes * min(steps, most_steps)
        self._control.upload()
        return rows
