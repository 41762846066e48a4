from rlaunch.runs.identity import Stillness
from rlaunch.runs.identity import beat as touch

__all__ = ["Stillness", "touch"]
