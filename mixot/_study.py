"""`study`: one experiment over a grid of sample sizes and other factors."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from mixot._arguments import as_count, as_size, check_key
from mixot._arrays import is_concrete
from mixot.batching.chunks import KEPT_CHUNK_PROGRAMS
from mixot.batching.cluster import Cluster
from mixot.batching.progress import progress_bar
from mixot.status import ConvergenceWarning
from mixot.studies.checkpoint import Part, Writer, as_directory, read_parts
from mixot.studies.grid import Cell, Outcomes, cells_of, read_factors, read_sizes
from mixot.studies.jobs import Design, Job
from mixot.studies.result import Study

# How many cells compile in the background, ahead of the one that runs.
_AHEAD = KEPT_CHUNK_PROGRAMS - 2


def study(
    experiment: Callable[..., Mapping[str, Any]],
    *,
    sizes: Iterable[int],
    replicates: int,
    key: PRNGKeyArray,
    factors: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Study:
    """Run `experiment(key, n, **factors)` many times in each cell of a grid.

    Replicate i at size n gets `fold_in(fold_in(key, n), i)` in every cell, so methods see the same
    draws, and sizes are independent.

    Args:
        experiment: A traceable function, whose n and factors are Python values. It returns a dict
            of scalars, in which `"converged"` marks failures.
        sizes: The values of n.
        replicates: How many in each cell.
        key: Seeds them all.
        factors: `{name: {label: value}}`. A list of numbers or text labels itself.
        checkpoint: A directory that keeps finished replicates, to resume from or to extend.
        batch_size, devices, progress: As for `replicate`.
    """
    if not callable(experiment):
        raise TypeError(f"experiment must be a function, not {type(experiment).__name__}.")
    check_key(key)
    if not is_concrete(jax.random.key_data(key)):
        raise TypeError("study runs on the host. Under jit, vmap or grad, use replicate.")
    if not jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "study shares its replicates among devices=. Call it outside jax.set_mesh."
        )
    width = None if batch_size is None else as_count(batch_size, "batch_size")
    count, cluster = as_size(replicates, "replicates"), Cluster.of(devices)
    design = Design(experiment, read_factors(factors), key, count, width, cluster)
    cells = cells_of(read_sizes(sizes), design.factors)
    directory = None if checkpoint is None else as_directory(checkpoint)
    cluster.require_agreement(repr((cells, directory is None)))

    jobs = _jobs(design, cells, [] if directory is None else read_parts(directory, cluster))
    if unfinished := [job for job in jobs if job.missing]:
        _run(design, unfinished, directory, progress)
    result = Study({job.cell: Outcomes.join(job.parts, count) for job in jobs})
    if result.failed:
        warnings.warn(result.describe_failures(), ConvergenceWarning, stacklevel=2)
    return result


def _jobs(design: Design, cells: list[Cell], parts: list[Part]) -> list[Job]:
    """Trace and check every cell before any runs, so that a mistake costs no work."""
    stored: dict[tuple, list[Part]] = {}
    for part in parts:
        design.admit(part)
        stored.setdefault(part.cell.identity, []).append(part)
    # Each old line of the grid is checked: at a size that both have, or else at an old one.
    checked = {cell.identity[1] for cell in cells if cell.identity in stored}
    for (_, labels), own in stored.items():
        if labels not in checked and design.can_run(own[0].cell):
            Job(design, own[0].cell).resume(own)
            checked.add(labels)
    if stored and not checked:
        raise ValueError(
            f"The checkpoint has none of this study's labels, so it may be another's. Include one "
            f"of its cells, such as {parts[0].cell}, or give this study another directory."
        )
    jobs, started = [], 0
    for cell in cells:
        jobs.append(job := Job(design, cell))
        job.resume(stored.get(cell.identity, []))
        if job.missing and (started := started + 1) <= _AHEAD:
            job.runner.prepare()
    return jobs


def _run(design: Design, jobs: list[Job], directory: Path | None, progress: bool | None) -> None:
    writer = Writer(directory) if directory is not None and design.cluster.host == 0 else None
    total = sum(stop - start for job in jobs for start, stop in job.missing)
    with progress_bar(total, progress) as bar:
        try:
            for place, job in enumerate(jobs):
                for later in jobs[place : place + _AHEAD]:
                    later.runner.prepare()
                bar.set_postfix_str(str(job.cell), refresh=False)
                for outcomes in job.run(bar.update, in_rounds=directory is not None):
                    if writer is not None:
                        writer.save(Part(job.origin, job.cell, outcomes))
        finally:
            if writer is not None:
                writer.close()
