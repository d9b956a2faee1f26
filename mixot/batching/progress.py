"""A progress bar for work that turns out to be long."""

import sys
import warnings
from typing import Any

import jax

_DELAY_SECONDS = 2


def progress_bar(total: int, show: bool | None) -> Any:
    """By default it shows in a terminal or a notebook, on the first host."""
    with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets text.
        from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    hidden = jax.process_index() > 0 or not (watched if show is None else show)
    delay = 0 if show else _DELAY_SECONDS
    return tqdm(total=total, unit=" replicates", disable=hidden, delay=delay, leave=False)
