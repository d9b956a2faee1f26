"""The devices that share a run, and the little that their hosts must tell each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mixot._platform import default_devices

AXIS = "replicates"


class Cluster(NamedTuple):
    """This host's devices, and its place among the hosts that take part."""

    mesh: Mesh
    host: int
    # One device of each host, through which they talk.
    envoys: Mesh

    @property
    def hosts(self) -> int:
        return self.envoys.size

    @property
    def device(self) -> Any:
        """The first of this host's."""
        return self.mesh.devices[0]

    @staticmethod
    def of(devices: Sequence[Any] | None) -> "Cluster":
        devices = default_devices() if devices is None else devices
        if not np.iterable(devices) or not all(isinstance(d, jax.Device) for d in devices):
            raise TypeError(f"devices must be a list such as jax.devices(), not {devices!r}.")
        local = [d for d in dict.fromkeys(devices) if d.process_index == jax.process_index()]
        envoys = {device.process_index: device for device in devices}
        if not local or len(envoys) not in (1, jax.process_count()):
            raise ValueError(
                "devices must name some of this host's alone, or some of every host's."
            )
        place = jax.process_index() if len(envoys) > 1 else 0
        return Cluster(
            Mesh(local, (AXIS,)), place, Mesh([envoys[i] for i in sorted(envoys)], ("hosts",))
        )

    def gather(self, message: bytes) -> list[bytes]:
        """Every host's message. It waits for all of them."""
        if self.hosts == 1:
            return [message]
        lengths = self._stack(np.array(len(message), np.uint32))
        # A few lengths, since each is compiled.
        padded = message.ljust(1 << max(int(lengths.max()).bit_length(), 10), b"\0")
        messages = self._stack(np.frombuffer(padded, np.uint8))
        return [own[:length].tobytes() for own, length in zip(messages, lengths, strict=True)]

    def _stack(self, own: np.ndarray) -> np.ndarray:
        apart, together = (NamedSharding(self.envoys, PartitionSpec(a)) for a in ("hosts", None))
        parts = jax.make_array_from_process_local_data(apart, own[None])
        return np.asarray(jax.jit(jnp.asarray, out_shardings=together)(parts))

    def require_agreement(self, text: str) -> None:
        if len(set(self.gather(text.encode()))) > 1:
            raise ValueError(
                "The hosts disagree on the experiment, the key or the count. Run the same program "
                "on each, or give each its own work with devices=jax.local_devices()."
            )
