"""95% confidence intervals for a mean."""

import math
from collections.abc import Sequence

# Student's t at 0.975, for 1 to 5 degrees of freedom.
_SMALL_SAMPLE_T = (12.706, 4.303, 3.182, 2.776, 2.571)


def t_quantile(freedom: int) -> float:
    if freedom <= len(_SMALL_SAMPLE_T):
        return _SMALL_SAMPLE_T[freedom - 1]
    # The Cornish-Fisher series about the normal quantile, good to 0.002 from here on.
    return 1.95996 + 2.37227 / freedom + 2.82250 / freedom**2 + 2.55585 / freedom**3


def half_width(values: Sequence[float]) -> float | None:
    """None for a single value, which says nothing about spread, and where one is not finite."""
    count = len(values)
    if count < 2 or not all(map(math.isfinite, values)):
        return None
    mean = math.fsum(values) / count
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)
    return t_quantile(count - 1) * deviation / math.sqrt(count)
