"""`grouped.fit`: G and α as one fit of the shared solver."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from mixot import _fit
from mixot._arrays import is_concrete
from mixot.grouped._admixture import ATOM, FRESH, Admixture
from mixot.grouped._marginal import read_alpha
from mixot.grouped._methods import check_length, on_groups
from mixot.grouped._result import BaseFit
from mixot.groups import Groups, read_groups, without_repeats
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.methods import MLE, Method, Moments
from mixot.status import positive_integer

_SHORT = 8
_PASSED_ON = {"weights", "weighting", "min_weight", "optimizer", "starts", "max_steps"}
_PASSED_ON |= {"tolerance", "damping"}


def fit(
    groups: Groups | ArrayLike,
    kernel: Kernel,
    k: int,
    *,
    key: PRNGKeyArray | None = None,
    method: Method = MLE(),  # noqa: B008
    alpha: ArrayLike | None = None,
    piece: int | None = None,
    known: Any = None,
    fixed: Any = None,
    bounds: Any = None,
    shared: Any = None,
    init: MixingMeasure | BaseFit | None = None,
    **options: Any,
) -> BaseFit:
    """Estimate a base measure G of at most k atoms, where each group mixes over its own DP(α G).

    It works under `jit`, `vmap`, `grad` and `jvp`, as `mixot.fit` does.

    Args:
        groups: `Groups`, or an array of shape `(m, N)` or `(m, N, d)`.
        kernel: The family of a row's components.
        method: `MLE()` maximises the exact marginal likelihood. `MMD()` and `Moments()` look at
            the pairs within groups, at a cost that is linear in the rows.
        alpha: The concentration, if it is known.
        piece: For `MLE()`, cut longer groups into pieces of at most this many rows, and multiply
            their likelihoods. Standard errors still go by whole groups. Traced labels need it.
        known, fixed, bounds, shared: As for `mixot.fit`.
        init: A measure, or an earlier fit, to start from.
        options: Those of `mixot.fit`: `weights` by group, `weighting`, `min_weight`, `optimizer`,
            `starts`, `max_steps`, `tolerance` and `damping`.
    """
    if unknown := set(options) - _PASSED_ON:
        raise TypeError(f"grouped.fit takes no {min(unknown)}=.")
    k, loss = positive_integer(k, "k"), on_groups(method)
    groups, known = read_groups(groups, known)
    if piece is not None and (piece := positive_integer(piece, "piece")) < 2:
        raise ValueError("piece must be at least 2, since single rows say nothing of alpha.")
    if loss.is_likelihood:
        if piece is None and not is_concrete(groups.labels):
            raise TypeError("Traced labels need piece=, such as the size of the largest group.")
        if k == 1:  # The rows are then independent, so short pieces are exact.
            piece = piece or _SHORT
        elif piece is None and is_concrete(groups):
            # Before the rows are laid out, with each group as long as the longest.
            check_length(int(np.bincount(groups.labels, groups.repeats * ~groups.absent).max()), k)
        groups, known = without_repeats(groups, known)
    elif piece is not None:
        raise ValueError("piece= is for MLE(). The other methods take groups of any size.")
    if alpha is not None and isinstance(method, Moments):
        raise ValueError("Moments() finds G without alpha, so it takes none.")

    fixed, bounds, shared = map(_for_joint, (fixed, bounds, shared))
    if alpha is not None:
        given, fresh, _ = read_alpha(alpha)
        # To `fixed`, NaN would mean free.
        xp: Any = np if is_concrete(given) else jnp
        fixed[FRESH] = xp.where(given >= 0, fresh, -1)
    elif k == 1:
        fixed[FRESH] = 1.0
    elif is_concrete(groups.labels, groups.repeats) and groups.sizes.max() <= 1:
        raise ValueError("No group has two rows, so alpha cannot be estimated. Use mixot.fit.")

    joint = _fit.fit(
        groups,
        Admixture(kernel, loss.is_likelihood, piece),
        k,
        key=key,
        method=loss,
        known=known,
        fixed=fixed or None,
        bounds=bounds or None,
        shared=shared or None,
        init=None if init is None else _joint_start(init),
        **options,
    )
    return BaseFit(joint, None if alpha is None else jnp.asarray(alpha, joint.n.dtype))


def _for_joint(option: Any) -> dict[str, Any]:
    """An option on the kernel's atoms and the weights, as one on those of an `Admixture`."""
    if not isinstance(option, Mapping):
        return {} if option is None else {ATOM: option}
    own = {name: value for name, value in option.items() if name != "weights"}
    return ({ATOM: own} if own else {}) | {name: option[name] for name in set(option) - set(own)}


def _joint_start(init: MixingMeasure | BaseFit) -> MixingMeasure:
    if not isinstance(init, MixingMeasure | BaseFit):
        raise TypeError(f"init must be a MixingMeasure or a BaseFit, not {type(init).__name__}.")
    if isinstance(init, BaseFit):
        return init.joint.measure
    return assemble(init.weights, {ATOM: init.atoms, FRESH: jnp.full_like(init.weights, 0.6)}, None)
