"""Going: use `rlaunch.curves.reading`."""

from rlaunch.curves.reading import Curves
from rlaunch.curves.store import Index, Store


def sample_tag(store: Store, index: Index, tag: str, count: int) -> list[tuple[int, float]]:
    return Curves(store).first(tag, 10**9)[-count:]
