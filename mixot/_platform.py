"""Which kind of device the program being traced is meant for."""

import contextlib
from typing import Any

import jax


def _chosen() -> Any:
    """The device or the platform's name that `jax.default_device` chose, or None."""
    return jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]


def default_devices() -> list[Any]:
    return [chosen] if isinstance(chosen := _chosen(), jax.Device) else jax.devices(chosen)


def on_cpu() -> bool:
    chosen = _chosen()
    return getattr(chosen, "platform", chosen or jax.default_backend()) == "cpu"


def tracing_for(device: Any) -> contextlib.AbstractContextManager:
    """A change of the default device discards JAX's traces, so it is made only between kinds."""
    same = device.platform == default_devices()[0].platform
    return contextlib.nullcontext() if same else jax.default_device(device)
