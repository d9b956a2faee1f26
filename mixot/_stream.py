"""Fitting data that arrive in blocks, with one block on the device at a time.

The search runs on a sample. A method that matches statistics then needs one more pass, and the
others take each step of their last descent from a pass of its own.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mixot._arrays import cast, is_concrete, replaced
from mixot._intake import compact, read_rows
from mixot._programs import bounded_jit
from mixot._report import data_terms, report
from mixot._setup import Request, Setup, prepare
from mixot.background import Background
from mixot.data import LOWER, OBSERVED, UPPER, Intervals, Rows
from mixot.kernels import Kernel
from mixot.methods._matching import Matching
from mixot.result import Fit
from mixot.solver import descent
from mixot.solver.solve import Solution, conclude, soften, softness_ladder, solve, stepper_for
from mixot.status import Status

_SLICE_CELLS = 2**22


@dataclasses.dataclass(frozen=True)
class Stream:
    """Data too large for the device, in place of x. They are read several times.

    Args:
        blocks: A list or other iterable that can be read again, a function that returns a fresh
            iterator, or an array to slice, such as a memory map. A block is an x, or a dict of
            `"x"` with any `"weights"` and `"known"`.
        sample: How many rows to keep for the search and for defaults such as a bandwidth.
    """

    blocks: Iterable[Any] | Callable[[], Iterable[Any]]
    sample: int = 2**16

    def __post_init__(self) -> None:
        if isinstance(self.blocks, Iterator):
            raise TypeError(
                "A stream is read several times. Pass a function that makes the iterator."
            )
        if self.sample < 1:
            raise ValueError(f"sample must be positive, not {self.sample}.")

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        blocks: Any = self.blocks() if callable(self.blocks) else self.blocks
        if shape := getattr(blocks, "shape", None):
            array, length = blocks, max(_SLICE_CELLS // int(np.prod(shape[1:])), 1)
            blocks = (array[start : start + length] for start in range(0, shape[0], length))
        for block in blocks:
            block = block if isinstance(block, Mapping) else {"x": block}
            if not {"x"} <= set(block) <= {"x", "weights", "known"}:
                raise ValueError(
                    f'A block has "x", and may have "weights" and "known", not {list(block)}.'
                )
            yield block


@dataclasses.dataclass
class Reader:
    """A stream's checked rows, with a mask in all blocks if any has missing cells."""

    stream: Stream
    read: Callable[..., tuple[Rows, Any]]
    masked: bool = False
    total: float = 0.0

    def __iter__(self) -> Iterator[Rows]:
        total, form = 0.0, None
        for number, block in enumerate(self.stream):
            if np.shape(block["x"])[:1] == (0,):
                continue
            try:
                rows, _ = self.read(block["x"], block.get("weights"), block.get("known"))
            except (TypeError, ValueError) as error:
                raise type(error)(f"In block {number} of the stream: {error}") from None
            own = rows.x.shape[1:], sorted(set(rows.known) - {OBSERVED})
            if own != (form := form or own):
                raise ValueError(
                    f"Block {number} of the stream has other columns or known values than block 0."
                )
            total += float(rows.weights.sum(dtype=float))
            self.masked |= OBSERVED in rows.known
            if rows.weights.any():
                yield self.with_mask(rows)
        if self.total and not np.isclose(total, self.total, rtol=1e-9):
            raise ValueError(
                f"The stream changed between passes, from {self.total:g} rows to {total:g}."
            )
        self.total = total

    def with_mask(self, rows: Rows) -> Rows:
        mask = {OBSERVED: np.ones(rows.x.shape, bool)} if self.masked else {}
        return Rows(rows.x, rows.weights, mask | rows.known)  # pyright: ignore[reportArgumentType]


def survey(
    stream: Stream,
    kernel: Kernel,
    weights: Any,
    known: Any,
    window: Any,
    background: Background | None,
) -> tuple[Reader | None, tuple[Any, Any, Any]]:
    """One pass that checks every row, and keeps a priority sample as x, weights and known.

    There is no reader if the sample holds all the rows.
    """
    if weights is not None or known is not None:
        raise ValueError(
            'Give weights and known in each block of a stream: {"x": ..., "weights": ...}.'
        )

    def read(x: Any, weights: Any, known: Any) -> tuple[Rows, Any]:
        return read_rows(x, kernel, weights, known, window, background, whole=False)

    reader, rng = Reader(stream, read), np.random.default_rng(0)
    kept, priorities, threshold = None, np.empty(0), 0.0
    for rows in reader:
        priorities = np.append(priorities, rows.weights / (1 - rng.random(rows.size)))
        if kept is not None:
            rows = jax.tree.map(lambda *a: np.concatenate(a), reader.with_mask(kept), rows)
        chosen = priorities > threshold
        if chosen.sum() > stream.sample:
            threshold = np.partition(priorities, -stream.sample - 1)[-stream.sample - 1]
            chosen = priorities > threshold
        # The extremes stay too, since they set ranges and levels.
        cells, counted = rows.x.reshape(rows.size, -1), rows.weights[:, None] > 0
        for sign in (1, -1):
            chosen[np.argmax(np.where(counted, sign * cells, -np.inf), 0)] = True
        kept, priorities = rows.take(chosen, rows.weights[chosen]), priorities[chosen]  # pyright: ignore
    if kept is None:
        raise ValueError("The stream has no rows.")
    shares = np.where(priorities > threshold, np.maximum(kept.weights, threshold), kept.weights)
    known = dict(reader.with_mask(kept).known)
    x = Intervals(known.pop(LOWER), known.pop(UPPER)) if LOWER in known else kept.x
    return reader if threshold else None, (
        x,
        shares * (reader.total / shares.sum(dtype=float)),
        known,
    )


def fit_stream(request: Request, reader: Reader) -> Fit:
    if not is_concrete(request) or request.optimizer is not None:
        raise NotImplementedError(
            "A stream takes no optimizer=, and cannot be fitted under a transform."
        )
    request.method.require_pair(request.kernel, reader.with_mask(request.rows))
    setup = _prepare(request)
    problem, plan, method = setup.problem, setup.plan, setup.problem.method

    def total(function: Callable, *arguments: Any) -> Any:
        """The sum of `function(setup, *arguments, rows)` over the blocks, in float64."""
        sums = None
        for number, rows in enumerate(reader):
            rows = Rows(rows.x, rows.weights / reader.total, rows.known)
            rows = cast(compact(rows, request.kernel), problem.rows.x.dtype)
            terms = jax.tree.map(
                np.float64, _on_block(function, setup, arguments, rows, np.int32(number))
            )
            sums = terms if sums is None else jax.tree.map(np.add, sums, terms)
        return jax.tree.map(lambda a: jnp.asarray(a, problem.rows.x.dtype), sums)

    if isinstance(method, Matching):
        if not method.streams:
            raise NotImplementedError(
                f"{type(method).__name__} needs all these rows at once. Use MLE() or MMD()."
            )
        problem = replaced(problem, method=_aim(method, total(_statistics)))
        setup = setup._replace(problem=problem)
    # A sampled row vouches only for itself against a needle.
    solution = _solve(
        replaced(problem, count=jnp.sum(problem.rows.weights > 0, dtype=problem.count.dtype)), plan
    )
    if method.reads_rows:
        solution = _finish(setup, solution, total)
    return _report(setup, solution, total(data_terms, solution.parameters))


def _finish(setup: Setup, solution: Solution, total: Callable) -> Solution:
    problem, limits, start, steps = setup.problem, setup.plan.limits, solution.parameters, 0
    state = None
    for stage in [soften(problem, s) for s in softness_ladder(problem)[1:]] or [problem]:
        stepper = stepper_for(stage, setup.plan)
        state = descent.init(stepper, start)
        while descent.unfinished(
            stepper, state, limits._replace(max_steps=limits.max_steps - steps)
        ):
            state = _step(stepper, state, total(_sums, stepper, state.trial))
        start, steps = state.best.parameters, steps + state.steps
    assert state is not None
    needle = solution.status == Status.SPURIOUS
    return _conclude(problem, state._replace(steps=steps), limits, needle, solution.starts)


def _statistics(setup: Setup, rows: Rows) -> Any:
    assert isinstance(setup.problem.method, Matching)
    return setup.problem.method.statistics(setup.problem.kernel, rows)


def _sums(setup: Setup, stepper: descent.Stepper, trial: Any, rows: Rows) -> Any:
    return replaced(stepper, problem=stepper.problem.on(rows)).sums(trial, jnp.int32(0))


@bounded_jit
def _on_block(function: Callable, setup: Setup, arguments: tuple, rows: Rows, number: Any) -> Any:
    key = jax.random.key(0) if setup.request.key is None else setup.request.key
    rows = setup.units.standardise(rows)
    rows = setup.problem.method.seeded(setup.problem.kernel, rows, jax.random.fold_in(key, number))
    return function(setup, *arguments, rows)


_prepare, _solve, _report = bounded_jit(prepare), bounded_jit(solve), bounded_jit(report)
_step, _conclude = eqx.filter_jit(descent.step), eqx.filter_jit(conclude)
_aim = eqx.filter_jit(lambda method, targets: method.aimed(targets))
