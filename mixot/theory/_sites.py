"""Rows and weights that stand for the whole sample space of some components.

They follow the components, so nothing depends on units: an adaptive rule on the line, every
outcome of a small discrete space, and otherwise importance sampling.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot.domains import Domain
from mixot.kernels import Custom, Kernel
from mixot.kernels._line import Chart, legendre
from mixot.theory._components import Components, Known, repeated
from mixot.theory._coordinates import Atoms
from mixot.theory._host import in_float64, over_tiles

Points = tuple[np.ndarray, Float[np.ndarray, " n"]]

DRAWS = 4096
# A site is dropped if no component has this log mass there.
_NEGLIGIBLE = -75.0
# More distinct rows of known values than this are sampled.
_FEW_DESIGNS = 12
_MOST_CANDIDATES, _MOST_OUTCOMES = 2**20, 2**14
_OUTWARDS = np.outer([-1, 1], 2.0 ** np.arange(-45, 45, 0.25)).ravel()


class Sites(NamedTuple):
    """Σ exp(log_weights) g(x) is the integral of g, averaged over the rows of known values."""

    x: np.ndarray
    known: Known
    log_weights: Float[np.ndarray, " n"]
    sampled: bool


def choose_sites(components: Components, atoms: Atoms, design: Known, least: int) -> Sites:
    """At least `least` sites, unless the sample space has fewer."""
    rows = _distinct_rows(design)
    found = None
    if len(rows) <= _FEW_DESIGNS:
        found = [_for_one_row(components, atoms, row, least) for row, _ in rows]
    if found is None or None in found:
        sites = _sampled(components, atoms, design, max(DRAWS, least))
    else:
        pieces = [
            (x, repeated(row, len(x)), log_weights + math.log(share))
            for (x, log_weights), (row, share) in zip(found, rows, strict=True)  # pyright: ignore
        ]
        x, known, log_weights = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        sites = Sites(x, known, log_weights, False)
    masses = np.exp(components.logs(atoms, sites.x, sites.known) + sites.log_weights).sum(1)
    if not (np.isfinite(masses) & (masses > 0)).all():
        raise ValueError(f"The density of {components.kernel.name} has no finite mass at an atom.")
    # A user's log density may leave out a constant.
    return sites._replace(log_weights=sites.log_weights - np.log(masses.mean()))


def _distinct_rows(design: Known) -> list[tuple[Known, float]]:
    if not design:
        return [({}, 1.0)]
    table = np.hstack([value.reshape(len(value), -1) for value in design.values()])
    _, firsts, counts = np.unique(table, return_index=True, return_counts=True, axis=0)
    return [
        ({name: value[first] for name, value in design.items()}, count / len(table))
        for first, count in zip(firsts, counts, strict=True)
    ]


def _for_one_row(components: Components, atoms: Atoms, row: Known, least: int) -> Points | None:
    kernel = components.kernel
    if components.row_shape:
        return _outcomes(components, atoms, row) if kernel.discrete else None
    if kernel.discrete:
        return _integers(components, atoms, row, least)
    return _panels(components, atoms, row) if kernel.integrable else None


def _panels(components: Components, atoms: Atoms, row: Known) -> Points:
    """Gauss's rule between the nodes of every component, halved until each mass is right."""
    kernel = components.kernel
    chart = Chart(-math.inf, math.inf) if kernel.period else kernel.chart()
    nodes, weights = legendre(np.dtype(float), 6, 6)

    def rule(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, ...]:
        z = left[:, None] + (right - left)[:, None] * nodes
        x, log_slope = over_tiles(_from_line, (chart,), z.ravel())
        log_weights = log_slope + np.log(np.outer(right - left, weights)).ravel()
        return x, log_weights, components.logs(atoms, x, repeated(row, len(x))) + log_weights

    domain = components.coordinates.domain
    edges = np.unique([in_float64(_edges, kernel, domain, atom, row) for atom in atoms])
    left, right, settled = edges[:-1], edges[1:], []
    for remaining in reversed(range(30)):
        middle = (left + right) / 2
        divisible = (left < middle) & (middle < right)
        left, middle, right = left[divisible], middle[divisible], right[divisible]
        logs = rule(np.r_[left, left, middle], np.r_[right, middle, right])[2]
        whole, *halves = np.exp(logs).reshape(len(atoms), 3, len(left), -1).sum(-1).swapaxes(0, 1)
        rough = (abs(whole - sum(halves)) > 1e-10).any(0) & (remaining > 0) & (len(left) < 4096)
        settled.append(np.stack([left[~rough], right[~rough]]))
        left, right = np.r_[left[rough], middle[rough]], np.r_[middle[rough], right[rough]]
        if not rough.any():
            break
    x, log_weights, logs = rule(*np.sort(np.hstack(settled)))
    kept = logs.max(0) > _NEGLIGIBLE
    return x[kept], log_weights[kept]


def _from_line(chart: Chart, z: Array) -> tuple[Array, Array]:
    return chart.from_line(z), chart.log_slope(z)


def _edges(kernel: Kernel, domain: Domain, coordinates: Array, row: dict) -> Array:
    atom = domain.unflatten(coordinates)
    if kernel.period:
        return jnp.append(kernel.quadrature(atom, row)[0][::2], jnp.array(kernel.extent(row)))
    line = kernel.line(atom, row)
    # Doubling steps would find a second mode past a deep trough.
    steps = np.r_[0, np.outer([-1, 1], 2.0 ** np.arange(3, 12)).ravel()]
    return jnp.append(line.quadrature()[0][1::2], line.centre + line.width * steps)


def _integers(components: Components, atoms: Atoms, row: Known, least: int) -> Points:
    """Every integer that has mass, or an even spread where a component has thousands."""

    def body(atom: np.ndarray) -> np.ndarray:
        grid = ladder
        for _ in range(4):
            (logs,) = components.logs(atom[None], grid, repeated(row, len(grid)))
            (alive,) = (logs >= logs.max() + _NEGLIGIBLE).nonzero()
            low, high = grid[np.clip([alive[0] - 1, alive[-1] + 1], 0, len(grid) - 1)]
            within = ladder[(ladder > low) & (ladder < high)]
            grid = np.union1d(np.round(np.linspace(low, high, 2048)), within)
        margin = np.arange(least + 1)
        return np.r_[grid, grid[0] - margin, grid[-1] + margin]

    steps = np.round(np.geomspace(1, 1e15, 2048))
    ladder = np.unique(np.r_[-steps, 0, steps])
    ladder = ladder[components.supports(ladder, repeated(row, len(ladder)))]
    x = np.unique(np.concatenate([body(atom) for atom in atoms]))
    x = x[components.supports(x, repeated(row, len(x)))]
    spacing = np.diff(x, prepend=x[0] - 1, append=x[-1] + 1)
    return x, np.log((spacing[1:] + spacing[:-1]) / 2)


def _outcomes(components: Components, atoms: Atoms, row: Known) -> Points | None:
    """All the outcomes of several columns, if they are few."""
    shape, (lowest, highest) = components.row_shape, components.kernel.extent(row)
    if not math.isfinite(highest - lowest):
        x = _sampled(components, atoms, repeated(row, 1), DRAWS).x
        lowest = max(lowest, x.min() - 4 * (x.min() < 0))
        highest = min(highest, x.max() + 4)
    levels, columns = int(highest - lowest) + 1, math.prod(shape)
    if columns * math.log(levels) > math.log(_MOST_CANDIDATES):
        return None
    x = float(lowest) + np.indices((levels,) * columns).reshape(columns, -1).T.reshape(-1, *shape)
    x = x[components.supports(x, repeated(row, len(x)))]
    return (x, np.zeros(len(x))) if len(x) <= _MOST_OUTCOMES else None


def _sampled(components: Components, atoms: Atoms, design: Known, count: int) -> Sites:
    """Equally many draws from each component."""
    from scipy.special import logsumexp

    kernel, k = components.kernel, len(atoms)
    count += -count % k
    order = np.random.default_rng(0).permutation(count)
    known = {name: value[order % len(value)] for name, value in design.items()}
    own = (
        "draw" in kernel.functions
        if isinstance(kernel, Custom)
        else kernel.overrides("draw", "sample")
    )
    if not (own or kernel.integrable):
        return _by_proposals(components, atoms, known, count)
    labels = np.arange(count, dtype=np.int32) % k
    x = in_float64(_draw, kernel, components.coordinates.domain, atoms, labels, known)
    return Sites(x, known, -logsumexp(components.logs(atoms, x, known), 0, count / k), True)  # pyright: ignore


def _draw(kernel: Kernel, domain: Domain, atoms: Array, labels: Array, known: dict) -> Array:
    return kernel.sample(jax.random.key(0), jax.vmap(domain.unflatten)(atoms), labels, known)


def _by_proposals(components: Components, atoms: Atoms, known: Known, count: int) -> Sites:
    """For a density without a sampler: draws from a Student law that is fitted to each atom."""
    from scipy.special import logsumexp
    from scipy.stats import multivariate_t

    kernel, shape, rng = components.kernel, components.row_shape, np.random.default_rng(0)
    columns = math.prod(shape)

    def rows_at(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if kernel.discrete:
            return np.round(z).reshape(-1, *shape), np.zeros(len(z))
        x, log_slope = over_tiles(_from_line, (kernel.chart(),), z.ravel())
        return x.reshape(-1, *shape), log_slope.reshape(z.shape).sum(1)

    def proposal(atom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def logs_at(z: np.ndarray) -> np.ndarray:
            x, log_slope = rows_at(z)
            own = {name: value[np.arange(len(z)) % count] for name, value in known.items()}
            return components.logs(atom[None], x, own)[0] + log_slope

        centre, widths, steps = np.zeros(columns), np.ones(columns), np.r_[0, _OUTWARDS]
        for column in np.tile(np.arange(columns), 12):
            logs = logs_at(centre + np.outer(steps, np.arange(columns) == column))
            centre[column] += steps[logs.argmax()]
            widths[column] = abs(steps[logs >= logs.max() - 0.5]).max()
        factor = np.diag(widths)
        for _ in range(8):
            noise = standard.rvs(1024, rng).reshape(-1, columns)
            logs = logs_at(centre + noise @ factor) - standard.logpdf(noise)
            # Capping the largest weights keeps a few draws from collapsing the proposal.
            shares = np.exp(np.minimum(logs - np.sort(logs)[-32], 0))
            spread = np.linalg.cholesky(np.atleast_2d(np.cov(noise.T, aweights=shares))).T
            centre, factor = centre + np.average(noise, 0, shares) @ factor, spread @ factor
        return centre, factor

    standard = multivariate_t(np.zeros(columns), df=4)
    laws = [proposal(atom) for atom in atoms]
    noise = standard.rvs(count, rng).reshape(len(atoms), -1, columns)
    z = np.vstack(
        [centre + own @ factor for own, (centre, factor) in zip(noise, laws, strict=True)]
    )
    logs = [
        standard.logpdf((z - centre) @ np.linalg.inv(factor)) - np.log(np.diag(factor)).sum()
        for centre, factor in laws
    ]
    x, log_slope = rows_at(z)
    kept = components.logs(atoms, x, known).max(0) > -np.inf
    log_weights = log_slope - logsumexp(logs, 0, count / len(atoms))
    return Sites(x[kept], {n: value[kept] for n, value in known.items()}, log_weights[kept], True)
