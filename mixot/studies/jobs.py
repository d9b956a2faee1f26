"""One cell's work: its traced experiment, the replicates that it has, and those that it lacks."""

import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mixot._arguments import is_typed_key
from mixot._fingerprint import equations
from mixot._platform import tracing_for
from mixot._version import __version__
from mixot.batching.cluster import Cluster
from mixot.batching.runner import Advance, Runner
from mixot.batching.traced import trace
from mixot.studies.checkpoint import CheckpointWarning, Origin, Part
from mixot.studies.grid import Cell, Factors, Outcomes, missing_spans

# These shape a traced program.
_LIBRARIES = "jax", "equinox", "optax", "numpy"
# Where digests cannot decide, this many replicates are run again. A few may reach another optimum.
_SPOT_CHECKS, _AGREEING = 256, 0.97


class Design(NamedTuple):
    """The arguments of `study` that all its cells share."""

    experiment: Callable[..., Mapping[str, Any]]
    factors: Factors
    key: PRNGKeyArray
    replicates: int
    batch_size: int | None
    cluster: Cluster

    def can_run(self, cell: Cell) -> bool:
        return all(label in self.factors[name] for name, label in cell.labels)

    def origin(self, digest: str = "") -> Origin:
        bits = np.asarray(jax.random.key_data(self.key)).tolist()
        libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
        software = f"mixot {__version__}, {libraries} on {self.cluster.device.platform}"
        if not jax.config.values["jax_threefry_partitionable"]:
            software += ", with its older random bits"
        x64 = jnp.result_type(float) == np.float64
        return Origin(f"{jax.random.key_impl(self.key)} {bits}", bool(x64), digest, software)

    def admit(self, part: Part) -> None:
        """Refuse a checkpoint that no cell of this study could have written."""
        own, other = self.origin(), part.origin
        if other.key != own.key:
            _refuse(f"key: {other.key}, not {own.key}")
        if other.x64 != own.x64:
            _refuse(f"dtype: it was made with jax_enable_x64 {'on' if other.x64 else 'off'}")
        if (names := set(dict(part.cell.labels))) != set(self.factors):
            _refuse(f"experiment, whose factors are {sorted(names)}")


class Job:
    def __init__(self, design: Design, cell: Cell):
        self.design, self.cell, self.parts = design, cell, list[Outcomes]()
        key = jax.random.fold_in(design.key, cell.n)
        try:
            with tracing_for(design.cluster.device):
                traced = trace(self._results, key)
        except Exception as error:
            error.add_note(f"This happened in the study's cell {cell}.")
            raise
        self.runner = Runner(traced, key, design.replicates, design.batch_size, design.cluster)

    def _results(self, key: PRNGKeyArray) -> list[Array]:
        factors = {name: self.design.factors[name][label] for name, label in self.cell.labels}
        results = self.design.experiment(key, self.cell.n, **factors)
        if not isinstance(results, Mapping) or not results:
            raise TypeError(
                f"The experiment must return a dict of scalars such as {{'error': ...}}, not "
                f"{results!r}."
            )
        for name, value in results.items():
            if not isinstance(name, str) or name in ("n", "replicate", *factors):
                raise ValueError(f"A result cannot be named {name!r}, which is taken or not text.")
            numeric = eqx.is_array_like(value) and not is_typed_key(value)
            if not numeric or jnp.shape(value) or jnp.iscomplexobj(value):
                raise TypeError(
                    f"The result {name!r} must be one real number, not {value!r}. Give each "
                    "entry a name, or use mixot.replicate."
                )
        self._names = list(results)
        arrays = (jnp.asarray(results[name]) for name in sorted(results))
        # NumPy's files cannot hold JAX's narrowest floats.
        return [a.astype(np.float32) if a.dtype.kind == "V" else a for a in arrays]

    @functools.cached_property
    def origin(self) -> Origin:
        return self.design.origin(self.runner.digest)

    def resume(self, parts: list[Part]) -> None:
        """Take over stored replicates, once sure that this experiment made them."""
        for origin in dict.fromkeys(part.origin for part in parts):
            own = [part.outcomes for part in parts if part.origin == origin]
            changed = f"experiment: the cell {self.cell} has changed"
            if any(set(outcomes.values) != set(self._names) for outcomes in own):
                _refuse(f"{changed} the names of its results")
            upgraded = origin.software != self.origin.software
            if not upgraded and origin != self.origin:
                _refuse(changed)
            steps = equations(self.runner.traced.replicates.program.jaxpr)
            opaque = upgraded or any("callback" in step.primitive.name for step in steps)
            if opaque and (name := self._disagreement(Outcomes.join(own))):
                _refuse(f"{changed} its {name!r} since {origin.software}")
            if upgraded:
                warnings.warn(
                    f"The checkpoint was made by {origin.software}. A sample of its replicates was "
                    "run again and agrees, which would miss a slight change to the experiment.",
                    CheckpointWarning,
                    stacklevel=4,
                )
        self.parts += [part.outcomes for part in parts]

    def _disagreement(self, stored: Outcomes) -> str | None:
        """A result that the first stored replicates do not give again."""
        first = stored.replicates[:_SPOT_CHECKS]
        start, count = int(first[0]), int(np.sum(first == first[0] + np.arange(len(first))))
        again = self._outcomes(start, self.runner.run(start, start + count, lambda _: None))
        self.runner.release()
        differing = (
            n for n, own in again.values.items() if not _agree(own, stored.values[n][:count])
        )
        return next(differing, None)

    @property
    def missing(self) -> list[tuple[int, int]]:
        return missing_spans(self.parts, self.design.replicates)

    def run(self, advance: Advance, in_rounds: bool) -> Iterator[Outcomes]:
        """The missing replicates, at once or as they are finished."""
        for span in self.missing:
            runner = self.runner
            rounds = (
                runner.rounds(*span, advance)
                if in_rounds
                else [(span[0], runner.run(*span, advance))]
            )
            for start, outputs in rounds:
                self.parts.append(self._outcomes(start, outputs))
                yield self.parts[-1]
        self.runner.release()

    def _outcomes(self, start: int, outputs: list[np.ndarray]) -> Outcomes:
        values = dict(zip(sorted(self._names), outputs, strict=True))
        return Outcomes(start + np.arange(len(outputs[0])), {n: values[n] for n in self._names})


def _agree(values: np.ndarray, stored: np.ndarray) -> bool:
    """Whether they differ by rounding and a solver's tolerance, but for another optimum or two."""
    new, old = values.astype(float), stored.astype(float)
    finite = old[np.isfinite(old)]
    spread = np.ptp(np.quantile(finite, [0.25, 0.75])) if len(finite) else 0
    close = np.isclose(new, old, rtol=1e-5, atol=0.01 * spread, equal_nan=True)
    return values.dtype == stored.dtype and close.mean() >= _AGREEING


def _refuse(difference: str) -> None:
    raise ValueError(
        f"The checkpoint is from a different {difference}. It is untouched, and Study.load reads "
        "it. Give this study another directory."
    )
