"""What lies within users' wrappers: the task's own rewards and threshold, its action mask, and running statistics."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlaunch.common.errors import UserError

# By name, since Stable-Baselines3, the old gym and many projects have copies. The first three change rewards only for
# learning, and the others count returns, so the rewards that reach any of them are the task's own.
_ABOVE_THE_TASK = {"NormalizeReward", "ClipReward", "ClipRewardEnv", "RecordEpisodeStatistics", "Monitor"}
_KEEP_REWARDS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "ObservationWrapper", "ActionWrapper", "OldGymEnv"}
MASK_NAMES = ("action_mask", "action_masks")
STATISTICS, _MOMENTS = ("obs_rms", "return_rms"), ("mean", "var", "count")
# Statistics of n steps move by about 1/n a step, so they are saved each time that n has grown by this share.
SAVE_GROWTH = 0.02


def _inner(layer: Any) -> Any:
    """What a wrapper wraps, be it Gymnasium's or the old gym's, or else None."""
    inner = getattr(layer, "__dict__", {}).get("env")
    return inner if inner is not layer and hasattr(inner, "step") and hasattr(inner, "action_space") else None


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment."""
    while env is not None:
        yield env
        env = _inner(env)


def _is_one_of(layer: Any, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The outermost `action_masks()`, as sb3-contrib has it."""
    methods = (getattr(layer, "action_masks", None) for layer in layers(env))
    return next(filter(callable, methods), None)


def mask_in(info: Any) -> Any:
    return next((info[name] for name in MASK_NAMES if name in info), None) if isinstance(info, dict) else None


def own_reward_layer(env: Any) -> Any:
    """The part of what a factory has made that gives the task's own rewards. Its other wrappers may define the task."""
    above = [layer for layer in layers(env) if _is_one_of(layer, _ABOVE_THE_TASK)]
    return above[-1].env if above and _inner(above[-1]) is not None else env


class After:
    """Passes each result of a layer's method through a function.

    It is no wrapper, since that would hide the layer's attributes from the user's code around it.
    """

    def __init__(self, layer: Any, method: str, function: Callable[[Any], Any]) -> None:
        self._method, self._function = getattr(layer, method), function
        setattr(layer, method, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(self._method(*arguments, **keywords))


class OwnRewards:
    """The sum of the rewards that a layer has given."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.total = layer, 0.0
        self.latest: Any = None  # of a vector environment
        After(layer, "step", self._add)

    def _add(self, result: Any) -> Any:
        if type(reward := result[1]) is float:
            self.total += reward
        else:
            self.latest = np.array(reward, float)  # a copy, since a vector wrapper may change them in place
            self.total += float(self.latest.sum())
        return result

    def in_place_of_wrapped(self, result: Any) -> Any:
        """A step of the outermost wrapper with the task's own reward, and with the wrapper's in its `info`."""
        observation, wrapped, terminated, truncated, info = result
        own, self.total = self.total, 0.0
        return observation, own, terminated, truncated, {**info, "wrapped_reward": wrapped}


def reward_threshold(layer: Any, play: Iterator[object]) -> float | None:
    """The return of `layer` at which its task counts as solved. `play` steps it, in case that is needed.

    A registered threshold is for the bare task. Where wrappers multiply its rewards, it is multiplied too, and where
    they change them in another way there is none.
    """
    *around, bare = layers(layer)
    for one in (*around, bare):
        if isinstance(stated := getattr(one, "reward_threshold", None), int | float):
            around, bare = around[: [*around, bare].index(one)], one
            break
    else:
        stated = getattr(getattr(bare, "spec", None), "reward_threshold", None)
    if stated is None or not math.isfinite(stated):
        return None
    if all(_is_one_of(one, _KEEP_REWARDS) for one in around):
        return float(stated)
    inner, outer, pairs = OwnRewards(bare), OwnRewards(layer), []
    for _ in play:
        if inner.total or outer.total:
            pairs.append((inner.total, outer.total))
            inner.total = outer.total = 0.0
        if len(pairs) == 100:
            break
    if not pairs or not pairs[0][0]:
        return None
    factor = pairs[0][1] / pairs[0][0]
    is_scaled = factor > 0 and all(math.isclose(given, factor * own, rel_tol=1e-4) for own, given in pairs)
    return float(f"{stated * factor:.6g}") if is_scaled else None


def _plain(value: Any) -> Any:
    """As JSON and checkpoints can hold it. JSON has no infinity, with which a running minimum begins."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray):
        return {"array": _plain(value.tolist()), "dtype": str(value.dtype)}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise UserError(f"A wrapper's state_dict cannot hold a {type(value).__name__}. Keep arrays, numbers and text.")


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return [_restored(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"array", "dtype"}:
        return np.array(_restored(value["array"]), value["dtype"])
    return float(value["float"]) if value.keys() == {"float"} else {key: _restored(v) for key, v in value.items()}


def _has_state_dict(layer: Any) -> bool:
    """That of an environment itself would hold an episode, and nothing learned."""
    return _inner(layer) is not None and all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def _statistics(layer: Any) -> dict[str, Any]:
    found = {name: getattr(layer, "__dict__", {}).get(name) for name in STATISTICS}
    return {name: rms for name, rms in found.items() if all(hasattr(rms, moment) for moment in _MOMENTS)}


def _stateful(env: Any) -> dict[str, Any]:
    """By names that stay the same when other wrappers, such as a time limit, come or go."""
    found: dict[str, Any] = {}
    for layer in layers(env):
        if _has_state_dict(layer) or _statistics(layer):
            name = type(layer).__name__
            found[f"{name} {len(found)}" if name in found else name] = layer
    return found


class WrapperState:
    """The running statistics of a batch's wrappers, such as `NormalizeObservation`, or their own `state_dict`.

    The copies of a wrapper share one set of statistics. Outside training, those that were loaded do not change.
    """

    def __init__(self, envs: Sequence[Any], saved: dict[str, Any] | None, training: bool) -> None:
        self._layers, self._steps, self._due = dict[str, Any](), 0, 0.0
        for env in envs:
            for name, layer in _stateful(env).items():
                vars(layer).update(_statistics(self._layers.setdefault(name, layer)))
                if saved and name in saved:
                    self._load(layer, _restored(saved[name]), training)

    @staticmethod
    def _load(layer: Any, state: dict[str, Any], training: bool) -> None:
        if _has_state_dict(layer):
            layer.load_state_dict(state)
        else:
            for name, rms in _statistics(layer).items():
                if name in state and np.shape(state[name]["mean"]) == np.shape(
                    rms.mean
                ):  # else the agent refuses this environment
                    vars(rms).update({moment: state[name][moment] for moment in _MOMENTS})
        if not training:
            layer.update_running_mean = False
            for rms in _statistics(layer).values():
                rms.update = _ignore  # copies of Gymnasium's wrappers often lack its switch

    def read(self) -> dict[str, Any]:
        def state_of(layer: Any) -> Any:
            if _has_state_dict(layer):
                return layer.state_dict()
            return {name: {key: getattr(rms, key) for key in _MOMENTS} for name, rms in _statistics(layer).items()}

        return {name: _plain(state_of(layer)) for name, layer in self._layers.items()}

    def read_if_due(self) -> dict[str, Any] | None:
        """Call this once a step."""
        self._steps += 1
        if not self._layers or self._steps < self._due:
            return None
        self._due = self._steps * (1 + SAVE_GROWTH)
        return self.read()


def _ignore(_values: Any) -> None:
    pass
