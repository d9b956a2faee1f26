"""A sweep, and a chain of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mixot._programs import bounded_jit
from mixot.bayes import _concentration
from mixot.bayes._cells import Cells
from mixot.bayes._concentration import Scalar
from mixot.bayes._random import index_below, log_gamma
from mixot.bayes._starts import nearest_seeds, rough_atoms
from mixot.bayes._threefry import fast_key
from mixot.bayes.atoms import AtomPrior, ConjugatePrior
from mixot.bayes.atoms._base import States
from mixot.bayes.priors import DirichletProcess, Hierarchy, MeasurePrior, Weights
from mixot.bayes.sampler import scoring
from mixot.bayes.sampler.labels import Labels, Members, draw_labels, seat
from mixot.bayes.sampler.model import CHUNK, Model, flatten, over_chunks, put, take
from mixot.bayes.sampler.split_merge import Franchise, split_or_merge
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, canonical_order

JUMPS = 3
# Chains start from between half this many clusters and this many, so that R-hat can tell.
_FIRST_CLUSTERS = 16
# Clusters that start alike need some sweeps to differ, or they would all merge.
_SETTLING = 30
# A rough atom whose log prior falls this far below all draws from the prior gives way to one.
_IMPLAUSIBLE = 30
# Atoms with more numbers than this are drawn only for the slots that have weight.
_LARGE_ATOM = 8
_FEW_GROUPS, _LARGE_GROUP = 64, 32


class Task(NamedTuple):
    """What a chain samples. `groups` has each row's group, in ascending order.

    Without a `Hierarchy`, all the rows of a group come from one atom.
    """

    rows: Rows
    kernel: Kernel
    prior: MeasurePrior | Hierarchy
    groups: Labels | None
    group_count: int

    @property
    def top(self) -> MeasurePrior:
        return self.prior.base if isinstance(self.prior, Hierarchy) else self.prior

    @property
    def sizes(self) -> Float[Array, " groups"]:
        assert self.groups is not None
        return jax.ops.segment_sum(self.rows.weights, self.groups, self.group_count)

    @property
    def has_large_groups(self) -> bool:
        """Whether an HDP's tables are too few and too large to split or merge its clusters."""
        few = self.group_count <= min(_FEW_GROUPS, self.rows.size // _LARGE_GROUP)
        return few and isinstance(self.top, DirichletProcess)

    def labelled(self, labels: Labels) -> Members:
        """Those that have a label of their own."""
        if self.groups is None or isinstance(self.prior, Hierarchy):
            return Members(labels, self.rows.weights > 0, None)
        # Padding falls past the last group, where sums drop it.
        of_rows = jnp.where(self.rows.weights > 0, self.groups, self.group_count)
        return Members(labels, self.sizes > 0, of_rows)


class State(NamedTuple):
    labels: Labels
    states: States
    weights: Weights
    concentration: Scalar
    log_likelihood: Scalar
    alpha: Scalar | None
    group_logs: Float[Array, "slots groups"] | None


class Record(NamedTuple):
    """What is kept of a state."""

    measure: MixingMeasure
    concentration: Scalar
    clusters: Int[Array, ""]
    log_likelihood: Scalar
    leftover: Scalar
    overflow: Scalar
    alpha: Scalar | None
    group_weights: Float[Array, "groups slots"] | None


@bounded_jit
def run_chain(
    key: PRNGKeyArray, task: Task, slots: int, draws: int, warmup: ArrayLike, thin: ArrayLike
) -> Record:
    law = task.top.atoms
    assert isinstance(law, AtomPrior)
    model = Model.of(task.kernel, law, task.rows)
    starting, key = jax.random.split(fast_key(key))
    settling = jnp.minimum(_SETTLING, jnp.asarray(warmup) // 4)

    def advance(number: Array, state: State) -> State:
        jumps = jnp.where(number < settling, 0, JUMPS)
        return sweep(jax.random.fold_in(key, number), task, model, state, jumps)

    def draw(state: State, number: Array) -> tuple[State, Record]:
        end = warmup + (number + 1) * thin
        state = jax.lax.fori_loop(jnp.where(number > 0, end - thin, 0), end, advance, state)
        return state, _record(task, model, state)

    return jax.lax.scan(draw, _start(starting, task, model, slots), jnp.arange(draws))[1]


def sweep(key: PRNGKeyArray, task: Task, model: Model, state: State, jumps: Array) -> State:
    """Change the partition with the weights summed out, then draw the weights, atoms and labels."""
    seating, jumping, concentrating, weighing, moving, labelling = jax.random.split(key, 6)
    prior, rows, slots = task.top, task.rows, len(state.weights.logs)
    members = labelled = task.labelled(state.labels)
    alpha = None
    if isinstance(task.prior, Hierarchy):
        seating, reseating = jax.random.split(seating)
        members, alpha = _tables(seating, task, task.prior, model, state)
        if task.has_large_groups:
            members, state = _jump_by_rows(reseating, task, model, state, members, alpha, jumps)

    def jump(number: Array, carry: tuple[Labels, States]) -> tuple[Labels, States]:
        own, current = jax.random.fold_in(jumping, number), members._replace(labels=carry[0])
        return split_or_merge(own, model, prior, state.concentration, current, carry[1])[:2]

    labels, states = jax.lax.fori_loop(0, jumps, jump, (members.labels, state.states))
    counts = members._replace(labels=labels).counts(slots, rows.x.dtype)
    place = _occupied_first(counts > 0)
    counts, states = put((counts, states), place, (counts, states))
    cells = Cells(place[members.by_row(labels)], rows.weights, slots)

    concentration = prior.update_concentration(concentrating, state.concentration, counts)
    weights = prior.weights(weighing, concentration, counts, CHUNK)
    states = _update_atoms(moving, model, cells, states, weights.width)
    labelling, sharing = jax.random.split(labelling)
    group_logs = None if alpha is None else _group_logs(sharing, task, cells, weights, alpha)

    def logs_of(index: Array) -> Float[Array, "chunk n"]:
        own = weights.logs[index, None] if group_logs is None else group_logs[index][:, task.groups]
        return own + labelled.pool(model.log_densities(take(states, index)))

    labels, logs = draw_labels(labelling, logs_of, weights.width, slots)
    log_likelihood = jnp.sum(logs, where=labelled.live)
    return State(labels, states, weights, concentration, log_likelihood, alpha, group_logs)


def _occupied_first(occupied: Array) -> Int[Array, " slots"]:
    """A new slot for each old one."""
    before = jnp.cumsum(occupied, dtype=jnp.int32)
    return jnp.where(occupied, before - 1, before[-1] + jnp.arange(len(before)) - before).astype(
        jnp.int32
    )


def _tables(
    key: PRNGKeyArray, task: Task, prior: Hierarchy, model: Model, state: State
) -> tuple[Members, Scalar]:
    """The Chinese restaurant franchise. Whole tables change atoms, which rows rarely do alone."""
    seating, serving, concentrating = jax.random.split(key, 3)
    rows, weights = task.rows, state.weights
    assert task.groups is not None and state.alpha is not None
    rates = state.alpha * jnp.exp(weights.logs)
    members = seat(seating, state.labels, task.groups, rows.weights > 0, rates)

    def logs_of(index: Array) -> Float[Array, "chunk n"]:
        logs = members.pool(model.log_densities(take(state.states, index)))
        return weights.logs[index, None] + logs

    labels, _ = draw_labels(serving, logs_of, weights.width, len(rates))
    tables = members.live.sum(dtype=rates.dtype)
    alpha = _concentration.update_from_tables(
        concentrating, prior.alpha, state.alpha, tables, task.sizes
    )
    return members._replace(labels=labels), alpha


def _jump_by_rows(
    key: PRNGKeyArray,
    task: Task,
    model: Model,
    state: State,
    tables: Members,
    alpha: Scalar,
    jumps: Array,
) -> tuple[Members, State]:
    """Splits and merges that cut across tables, and new tables after them."""
    assert task.groups is not None
    (jumping, seating), groups, live = jax.random.split(key), task.groups, task.rows.weights > 0

    def jump(number: Array, carry: tuple) -> tuple:
        labels, states, logs = carry
        own, members = jax.random.fold_in(jumping, number), Members(labels, live, None)
        franchise = Franchise(logs, alpha, groups, task.group_count)
        return split_or_merge(own, model, task.top, state.concentration, members, states, franchise)

    start = tables.by_row(tables.labels), state.states, state.weights.logs
    labels, states, logs = jax.lax.fori_loop(0, jumps, jump, start)
    return seat(seating, labels, groups, live, alpha * jnp.exp(logs)), state._replace(states=states)


def _group_logs(
    key: PRNGKeyArray, task: Task, cells: Cells, weights: Weights, alpha: Scalar
) -> Float[Array, "slots groups"]:
    counts = jnp.zeros((cells.count, task.group_count), alpha.dtype)
    counts = counts.at[cells.labels, task.groups].add(cells.weights)

    def fill(index: Array, logs: Array) -> Array:
        shapes = counts[index] + alpha * jnp.exp(weights.logs[index, None])
        return logs.at[index].set(log_gamma(jax.random.fold_in(key, index[0]), shapes))

    logs = over_chunks(fill, weights.width, cells.count, jnp.full_like(counts, -jnp.inf))
    return jax.nn.log_softmax(logs, 0)


def _update_atoms(
    key: PRNGKeyArray, model: Model, cells: Cells, states: States, width: Array
) -> States:
    law = model.law
    if model.conjugacy is None:
        return scoring.update_atoms(key, model, cells, states)
    assert isinstance(law, ConjugatePrior)
    statistics, (shared, own) = model.statistics(cells), jax.random.split(key)
    states = law.gibbs_shared(shared, statistics, states)
    if len(model.ruler) <= _LARGE_ATOM:
        return law.gibbs(own, statistics, states)

    def fill(index: Array, states: States) -> States:
        chunk = take((statistics, states), index)
        return put(states, index, law.gibbs(jax.random.fold_in(own, index[0]), *chunk))

    return over_chunks(fill, width, cells.count, states)


def _start(key: PRNGKeyArray, task: Task, model: Model, slots: int) -> State:
    counting, seeding, drawing = jax.random.split(key, 3)
    rows, law, dtype = task.rows, model.law, task.rows.x.dtype
    most = min(slots, _FIRST_CLUSTERS)
    count = most - index_below(counting, most // 2 + 1)
    count = task.top.first_clusters(count, slots)
    assert law.domain is not None
    if rows.columns == 1 and law.domain.parts[0].simplices:
        # One word is no nearer to another than to a third.
        labels = index_below(seeding, count, (rows.size,))
    else:
        labels = nearest_seeds(task.kernel, rows, count, seeding)
    if (of_rows := task.labelled(labels).of_rows) is not None:
        labels = jnp.zeros(task.group_count, jnp.int32).at[of_rows].set(labels)
    cells = Cells(task.labelled(labels).by_row(labels), rows.weights, slots)
    states = law.states(drawing, slots)
    if model.conjugacy is not None:
        assert isinstance(law, ConjugatePrior)
        states = law.given(model.statistics(cells), states).typical()
    else:
        sets = rows.weights * (cells.labels == jnp.arange(slots)[:, None])
        rough = law.to_states(rough_atoms(task.kernel, rows, sets))
        table, unflatten = flatten(rough)
        plausible = law.log_density(rough) > law.log_density(states).min() - _IMPLAUSIBLE
        table = jnp.where(plausible[:, None], table, flatten(states)[0])
        states = unflatten(jnp.where(law.marked("shared"), table[0], table))

    zero, counts = jnp.zeros((), dtype), cells.sum(jnp.ones_like(rows.weights))
    weights = Weights(jnp.log(counts / counts.sum()), jnp.int32(slots), zero, zero)
    concentration = _concentration.first_concentration(task.top.concentration)
    alpha = group_logs = None
    if isinstance(task.prior, Hierarchy):
        alpha = _concentration.first_concentration(task.prior.alpha)
        group_logs = jnp.zeros((slots, task.group_count), dtype)
    return State(labels, states, weights, concentration, zero, alpha, group_logs)


def _record(task: Task, model: Model, state: State) -> Record:
    weights, domain = jnp.exp(state.weights.logs), model.law.domain
    atoms = model.law.to_atoms(state.states)
    order = canonical_order(assemble(weights, atoms, domain))
    counts = task.labelled(state.labels).counts(len(weights), weights.dtype)
    return Record(
        measure=assemble(weights[order], take(atoms, order), domain),
        concentration=state.concentration,
        clusters=jnp.sum(counts > 0, dtype=jnp.int32),
        log_likelihood=state.log_likelihood,
        leftover=state.weights.leftover,
        overflow=state.weights.overflow,
        alpha=state.alpha,
        group_weights=None if state.group_logs is None else jnp.exp(state.group_logs[order]).T,
    )
