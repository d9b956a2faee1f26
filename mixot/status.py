"""How a computation ended, as a code that can be traced."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached a stationary point."""
