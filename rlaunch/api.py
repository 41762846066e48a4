"""The Python API. docs/extending.md describes it; these names are stable.

Each name is imported when it is first used, so that reading a run's results needs no torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlaunch.algos.a3c import A3C as A3C
    from rlaunch.algos.agent import Agent as Agent
    from rlaunch.algos.agent import SynchronousAgent as SynchronousAgent
    from rlaunch.algos.distributions import SquashedGaussian as SquashedGaussian
    from rlaunch.algos.dqn import DQN as DQN
    from rlaunch.algos.feudal import FeUdal as FeUdal
    from rlaunch.algos.losses import advantages as advantages
    from rlaunch.algos.losses import critic_loss as critic_loss
    from rlaunch.algos.losses import policy_loss_and_entropy as policy_loss_and_entropy
    from rlaunch.algos.networks import Encoder as Encoder
    from rlaunch.algos.networks import Memory as Memory
    from rlaunch.algos.ppo import PPO as PPO
    from rlaunch.algos.r2d2 import R2D2 as R2D2
    from rlaunch.algos.rollout import Rollout as Rollout
    from rlaunch.algos.rollout import State as State
    from rlaunch.algos.sac import SAC as SAC
    from rlaunch.algos.settings import AgentSettings as AgentSettings
    from rlaunch.algos.settings import OptimizerSettings as OptimizerSettings
    from rlaunch.algos.standalone import ReplayBuffer as ReplayBuffer
    from rlaunch.algos.standalone import StandaloneAgent as StandaloneAgent
    from rlaunch.algos.vtrace import VTrace as VTrace
    from rlaunch.envs.base import ActionSpace as ActionSpace
    from rlaunch.envs.base import Spaces as Spaces
    from rlaunch.envs.batch import Game as Game
    from rlaunch.envs.families import Family as Family
    from rlaunch.envs.settings import EnvSettings as EnvSettings
    from rlaunch.play.policy import load_policy as load_policy
    from rlaunch.results.reading import open_run as open_run

_NAMES = {
    "algos.a3c": ["A3C"],
    "algos.agent": ["Agent", "SynchronousAgent"],
    "algos.distributions": ["SquashedGaussian"],
    "algos.dqn": ["DQN"],
    "algos.feudal": ["FeUdal"],
    "algos.losses": ["advantages", "critic_loss", "policy_loss_and_entropy"],
    "algos.networks": ["Encoder", "Memory"],
    "algos.ppo": ["PPO"],
    "algos.r2d2": ["R2D2"],
    "algos.rollout": ["Rollout", "State"],
    "algos.sac": ["SAC"],
    "algos.settings": ["AgentSettings", "OptimizerSettings"],
    "algos.standalone": ["ReplayBuffer", "StandaloneAgent"],
    "algos.vtrace": ["VTrace"],
    "envs.base": ["ActionSpace", "Spaces"],
    "envs.batch": ["Game"],
    "envs.families": ["Family"],
    "envs.settings": ["EnvSettings"],
    "play.policy": ["load_policy"],
    "results.reading": ["open_run"],
}
_MODULES = {name: f"rlaunch.{module}" for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:  # or a type checker would take any misspelt name for one of these
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
