"""The slope of log mean against log n, with its Monte Carlo error."""

import dataclasses
import statistics

import numpy as np


@dataclasses.dataclass(frozen=True, repr=False)
class Rate:
    """The least-squares line log mean = intercept + slope × log n.

    Attributes:
        standard_error: Of the slope, from the means' Monte Carlo errors. It does not allow for
            the gap between these sizes and the limit.
        straightness: The p-value of the line's lack of fit. A small one says that the slope still
            changes with n. NaN for two sizes.
        failed: The replicates that failed at these sizes.
    """

    slope: float
    intercept: float
    standard_error: float
    straightness: float
    sizes: tuple[int, ...]
    failed: int

    @staticmethod
    def of(sizes: np.ndarray, means: np.ndarray, errors: np.ndarray, failed: int) -> "Rate":
        from scipy.special import chdtrc

        design = np.column_stack([np.ones(len(sizes)), np.log(sizes)])
        logs, noise, hat = np.log(means), errors / means, np.linalg.pinv(design)
        intercept, slope = hat @ logs
        straightness = np.nan
        if len(sizes) > 2 and (noise > 0).all():
            misfit = np.linalg.lstsq(design / noise[:, None], logs / noise)[1].sum()
            straightness = chdtrc(len(sizes) - 2, misfit)
        numbers = slope, intercept, np.linalg.norm(hat[1] * noise), straightness
        return Rate(*map(float, numbers), sizes=tuple(sizes.tolist()), failed=failed)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        reach = statistics.NormalDist().inv_cdf((1 + level) / 2) * self.standard_error
        return self.slope - reach, self.slope + reach

    @property
    def lower(self) -> float:
        """The lower end of the slope's 95% interval."""
        return self.interval()[0]

    @property
    def upper(self) -> float:
        return self.interval()[1]

    def __repr__(self) -> str:
        failures = f", {self.failed} replicates failed" if self.failed else ""
        return (
            f"Rate: slope {self.slope:.3f}, 95% interval {self.lower:.3f} to {self.upper:.3f}, "
            f"n from {min(self.sizes)} to {max(self.sizes)}{failures}"
        )
