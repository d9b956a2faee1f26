"""Libraries that only some features need."""

import importlib
from types import ModuleType


def optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}. Install mixot with its extra: pip install '.[{extra}]'",
            name=error.name,
        ) from error
