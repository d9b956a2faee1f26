"""Each distance from its definition, in SciPy and POT. Weights are a and b; atoms are x and y."""

import itertools

import numpy as np
from scipy import optimize, special, stats
from transport_cases import euclidean, pot_cost


def wasserstein(a, x, b, y, r=1, ground=euclidean):
    return pot_cost(a, b, ground(x, y) ** r) ** (1 / r)


def bottleneck(a, x, b, y):
    """The least length at which Hall's condition holds for every set of atoms of either side."""

    def feasible(a, b, near):
        subsets = np.array(list(itertools.product([False, True], repeat=len(a))))
        return (subsets @ a <= (subsets @ near) @ b * (1 + 1e-12)).all()

    ground = euclidean(x, y)
    lengths = np.unique(ground)
    return next(t for t in lengths if feasible(a, b, ground <= t) & feasible(b, a, t >= ground.T))


def arc_length(x, y, period=2 * np.pi):
    turns = (x.reshape(len(x), 1, -1) - y.reshape(len(y), -1)) / period
    return np.linalg.norm(np.angle(np.exp(2j * np.pi * turns)) * period / (2 * np.pi), axis=-1)


def sliced(a, x, b, y, directions):
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    costs = [((x[:, None] - y) @ unit) ** 2 for unit in units]
    return np.mean([pot_cost(a, b, cost) for cost in costs]) ** 0.5


def orlicz(a, x, b, y):
    ground, top = euclidean(x, y), bottleneck(a, x, b, y)

    def excess(factor):
        return pot_cost(a, b, np.expm1(np.minimum(ground / (factor * top), 21))) - 1

    return top and top * optimize.brentq(excess, 0.05, 1.5, xtol=1e-12)


def generalized(a, x, b, y, index):
    return pot_cost(a, b, (abs(x[:, None] - y) ** index).sum(2)) ** (1 / max(index))


def voronoi(a, x, b, y):
    y, which = np.unique(y, axis=0, return_inverse=True)
    b, ground = np.bincount(which.ravel(), b), euclidean(x, y)
    loss = 0
    for j in range(len(b)):
        cell = ground.argmin(1) == j
        loss += abs(a[cell].sum() - b[j]) + a[cell] @ ground[cell, j] ** min(cell.sum(), 2)
    return loss


def product(a, x, b, y, N):
    if len(a) != len(b):
        return np.nan
    ground = N**0.5 * euclidean(x, y) + abs(a[:, None] - b)
    return ground[optimize.linear_sum_assignment(ground)].sum()


def moments(a, x, b, y, degree):
    powers = [
        p for p in itertools.product(range(degree + 1), repeat=x.shape[1]) if sum(p) <= degree
    ]
    return max(abs(a @ (x**p).prod(1) - b @ (y**p).prod(1)) for p in powers[1:])


def of_log_densities(name, log_p, log_q, weights):
    p, q = np.exp(log_p), np.exp(log_q)
    if name == "hellinger":
        return np.sqrt(np.sum(weights * (p**0.5 - q**0.5) ** 2) / 2)
    if name == "total_variation":
        return np.sum(weights * abs(p - q)) / 2
    with np.errstate(invalid="ignore"):
        return np.sum(weights * (np.where(p > 0, p * (log_p - log_q), 0) - p + q))


def unit_normal_divergence(a, x, b, y, name):
    """By the midpoint rule, within ten units of any atom."""
    cells = np.unique(np.r_[x, y].round()[:, None] + np.arange(-10, 10))
    grid = (cells[:, None] + (np.arange(200) + 0.5) / 200).reshape(-1, 1)
    logs = (special.logsumexp(stats.norm.logpdf(grid - t), 1, w) for w, t in [(a, x), (b, y)])
    return of_log_densities(name, *logs, 1 / 200)


def unit_normal_mmd(a, x, b, y):
    """At bandwidth one, from the characteristic functions."""
    w = np.linspace(-6, 6, 2**18 + 1 if np.ptp(np.r_[x, y]) > 30 else 201)[:, None]
    gap = np.exp(1j * w * (x - x[0])) @ a - np.exp(1j * w * (y - x[0])) @ b
    spectrum = stats.norm.pdf(w[:, 0]) * np.exp(-(w[:, 0] ** 2))
    return np.sqrt(np.sum(spectrum * abs(gap) ** 2) * (w[1, 0] - w[0, 0]))
