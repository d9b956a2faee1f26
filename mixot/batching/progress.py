"""A progress bar for work that turns out to be long."""

from typing import Any

import jax

_DELAY_SECONDS = 2


def progress_bar(total: int, show: bool | None) -> Any:
    """By default it shows in a terminal or a notebook, on the first host."""
    from tqdm.auto import tqdm

    hidden = True if jax.process_index() else None if show is None else not show
    delay = 0 if show else _DELAY_SECONDS
    return tqdm(total=total, unit=" replicates", disable=hidden, delay=delay, leave=False)
