"""95% confidence intervals for a mean."""

import math
from collections.abc import Sequence

# Student's t at 0.975, for 1 to 9 degrees of freedom.
_SMALL_SAMPLE_T = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004, 2.262157)


def t_quantile(freedom: int) -> float:
    if freedom <= len(_SMALL_SAMPLE_T):
        return _SMALL_SAMPLE_T[freedom - 1]
    # The Cornish-Fisher series about the normal quantile, good to 0.00001 from here on.
    return 1.959964 + 2.372271 / freedom + 2.822499 / freedom**2 + 2.555850 / freedom**3 + 1.589534 / freedom**4


def half_width(values: Sequence[float]) -> float | None:
    """None for a single value, which says nothing about spread, and where one is not finite."""
    count = len(values)
    if count < 2 or not all(map(math.isfinite, values)):
        return None
    mean = math.fsum(values) / count
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)
    return t_quantile(count - 1) * deviation / math.sqrt(count)
