"""An experiment of AIcrowd's Procgen starter kit, an RLlib configuration, as a profile."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
from msgspec import Meta
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.fields import Fraction, Positive, Section, Size, Weight
from rlaunch.config import document
from rlaunch.config.binding import Binder, fold
from rlaunch.config.schema import Count, Profile
from rlaunch.envs.protocols import PROCGEN_SCORES
from rlaunch.envs.settings import ProcgenSettings

_AGENTS = {"ppo": "ppo", "randompolicy": "random", "custom/customrandomagent": "random"}
_FRAMES = {"procgen_env_wrapper": 1, "stacked_procgen_env": 4}
_ENV_FILES = {"procgen_env_wrapper": "envs/procgen_env_wrapper.py", "stacked_procgen_env": "envs/framestack.py"}
_IMPALA_MODELS = ("impala_cnn_tf", "impala_cnn_torch")
_IMPALA = {"convolutions": [], "impala": [16, 32, 32], "dense": [256]}
MAX_BATCH_PER_WORKER = 4096
# The settings that are one key of a profile, so that a grid over them is a sweep.
_SWEPT_AS = {
    "lr": "optimizer.learning_rate", "grad_clip": "optimizer.max_gradient_norm", "gamma": "agent.gamma",
    "lambda": "agent.gae_lambda", "vf_loss_coeff": "agent.value_weight", "entropy_coeff": "agent.entropy_weight",
    "clip_rewards": "agent.clip_rewards", "clip_param": "agent.ppo.clip", "vf_clip_param": "agent.ppo.value_clip",
    "num_sgd_iter": "agent.ppo.epochs", "horizon": "env.max_steps", "seed": "seed", "env_config.env_name": "env.id",
    **{f"env_config.{name}": f"env.procgen.{name}" for name in ProcgenSettings.__struct_fields__},
}  # fmt: skip


# The keys that carry over, with the defaults of RLlib 0.8's PPO.
class _Game(ProcgenSettings, frozen=True):
    env_name: str = "coinrun"


class _Model(Section, frozen=True):
    custom_model: str | None = None
    custom_preprocessor: str | None = None
    conv_filters: tuple[tuple[Size, tuple[Size, Size], Size], ...] | None = None
    fcnet_hiddens: tuple[Size, ...] = (256, 256)


class _Config(Section, frozen=True):
    env_config: _Game = _Game()
    model: _Model = _Model()
    gamma: Fraction = 0.99
    lambda_: Fraction = 1.0
    lr: Weight = 5e-5
    num_sgd_iter: Size = 30
    sgd_minibatch_size: Size = 128
    train_batch_size: Size = 4000
    rollout_fragment_length: Size = 200
    sample_batch_size: Size | None = None  # the fragment's older name
    observation_filter: str = "NoFilter"
    kl_coeff: Weight = 0.2
    vf_share_layers: bool = False
    vf_loss_coeff: Weight = 1.0
    entropy_coeff: Weight = 0.0
    clip_param: Positive = 0.3
    vf_clip_param: Positive = 10.0
    grad_clip: Positive = 1e12
    clip_rewards: bool = False
    horizon: Size | None = None
    num_workers: Count = 2
    num_envs_per_worker: Size = 1
    num_gpus: Weight = 0
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None


class _Stop(Section, frozen=True):
    timesteps_total: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    episode_reward_mean: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None


class _Experiment(Section, frozen=True):
    run: str
    env: str = "procgen_env_wrapper"
    stop: _Stop = _Stop()
    keep_checkpoints_num: Size = 3
    config: _Config = _Config()


def _keys(node: Node) -> set[str]:
    pairs = node.value if isinstance(node, MappingNode) else []
    return {fold(key.value) for key, _ in pairs if isinstance(key, ScalarNode)}


def is_experiment(node: MappingNode) -> bool:
    return _keys(node).isdisjoint(Profile.__struct_fields__) and any("run" in _keys(v) for _, v in node.value)


def _grids(node: Node, path: str = "") -> Iterator[tuple[str, Node, list[Node]]]:
    """Each of Tune's `grid_search`es, with the key that it stands at and its values."""
    for key, value in (
        (pair for layer in document.layers(node) for pair in layer) if isinstance(node, MappingNode) else ()
    ):
        if (name := fold(str(key.value))) == "grid_search":
            yield path.removeprefix("config."), node, value.value if isinstance(value, SequenceNode) else []
        else:
            yield from _grids(value, f"{path}.{name}".lstrip("."))


def grid(root: MappingNode) -> dict[str, list[str]]:
    """The values of the experiment's grid, by the profile key that each sets. Empty if it has none."""
    axes = {}
    for key, node, values in _grids(root.value[0][1]):
        if not values or key not in _SWEPT_AS or not all(isinstance(value, ScalarNode) for value in values):
            raise UserError(
                f"{document.where(node)}: {key}: rlaunch cannot sweep this grid_search. It takes a list of values for "
                f"{', '.join(name for name in _SWEPT_AS if '.' not in name)} or a key of env_config. Keep one value."
            )
        axes[_SWEPT_AS[key]] = [value.value for value in values]
    return axes


def _known_part(node: Node, kind: Any, ignored: list[str], prefix: str = "") -> Node:
    """`node` without the keys that `kind` lacks, whose names go to `ignored`."""
    if "grid_search" in _keys(node):  # the sweep sets each value in turn
        return next(_grids(node))[2][0]
    if not isinstance(node, MappingNode) or get_args(kind) or not issubclass(kind, Section):
        return node
    fields, kept = {field.name.rstrip("_"): field for field in msgspec.structs.fields(kind)}, []
    for key, value in (pair for layer in document.layers(node) for pair in layer):
        if (field := fields.get(fold(str(key.value)))) is None:
            ignored.append(f"{prefix}{key.value}")
        elif value.value != "":
            inner = _known_part(value, field.type, ignored, "" if field.name == "config" else f"{field.name}.")
            kept.append((ScalarNode(key.tag, field.name, key.start_mark, key.end_mark), inner))
    return MappingNode(node.tag, kept, node.start_mark, node.end_mark)


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


class Batch(NamedTuple):
    workers: int
    envs: int  # of each worker
    rollout: int
    minibatches: int

    @property
    def steps(self) -> int:
        return self.workers * self.envs * self.rollout


def fit_batch(config: _Config, workers: int | None, cores: int) -> Batch:
    """The rollout is kept, since it decides how far advantages look. The batch is as near as whole rollouts allow."""
    rollout = config.sample_batch_size or config.rollout_fragment_length
    envs = max(round(config.train_batch_size / rollout), 1)
    workers = workers or max(d for d in _divisors(envs) if d <= min(max(config.num_workers, 1), cores))
    each = min(max(round(envs / workers), 1), MAX_BATCH_PER_WORKER)
    minibatches = round(workers * each * rollout / config.sgd_minibatch_size)
    return Batch(workers, each, rollout, min(max(minibatches, 1), rollout))


def _batch_notices(config: _Config, batch: Batch) -> Iterator[str]:
    kept = "kept" if batch.steps == config.train_batch_size else f"train_batch_size is {config.train_batch_size:,}"
    yield f"Each worker plays {batch.envs} game(s) for {batch.rollout} steps, so the batch is {batch.steps:,} ({kept})."
    one_round = max(config.num_workers, 1) * config.num_envs_per_worker * batch.rollout
    if (collected := math.ceil(config.train_batch_size / one_round) * one_round) != batch.steps:
        yield f"RLlib would collect {collected:,} steps for a batch, since each of its games adds whole fragments."
    if (size := batch.steps // batch.minibatches) != config.sgd_minibatch_size:
        yield f"A minibatch has {size:,} steps, where sgd_minibatch_size is {config.sgd_minibatch_size:,}."


def _uses_impala(model: _Model) -> bool:
    return (model.custom_model or "").startswith("impala_cnn") or not model.conv_filters


def _network(model: _Model) -> dict[str, Any]:
    if _uses_impala(model) or model.conv_filters is None:
        return _IMPALA
    layers = [{"channels": c, "kernel": k, "stride": s, "padding": k // 2} for c, (k, _), s in model.conv_filters]
    return {"convolutions": layers, "dense": model.fcnet_hiddens}


def _training_notices(config: _Config) -> Iterator[str]:
    model = config.model
    if model.custom_model in _IMPALA_MODELS:
        yield f"The model '{model.custom_model}' is replaced by rlaunch's IMPALA network, which has the kit's layers."
    else:
        subject = f"The model '{model.custom_model}'" if model.custom_model else "RLlib's own model"
        source = "the IMPALA network" if _uses_impala(model) else "square conv_filters and then fcnet_hiddens"
        yield f"{subject} is replaced by {source}, with ReLU throughout, on pixels divided by 255."
        if not config.vf_share_layers:
            yield "The policy and the value share their layers, though config.vf_share_layers is not true."
    if config.kl_coeff:
        yield f"There is no KL penalty, where RLlib's kl_coeff would begin at {config.kl_coeff:g}."
    if config.clip_rewards:
        yield "Rewards are clipped to between -1 and 1, where RLlib takes their sign."
    if config.observation_filter != "NoFilter":
        yield f"{config.observation_filter} is replaced by statistics that are measured once, before training."


def _code_notice(experiment: _Experiment) -> str:
    unused = [f"the environment '{experiment.env}' ({_ENV_FILES[experiment.env.casefold()]})", "models/"]
    if preprocessor := experiment.config.model.custom_preprocessor:
        unused.append(f"the preprocessor '{preprocessor}'")
    unused += [f"the algorithm '{experiment.run}'", "callbacks.py"]
    return f"None of the kit's Python is run, so your changes to it have no effect: {', '.join(unused)}."


def _read(root: MappingNode, tell: Callable[[str], object]) -> _Experiment:
    if len(root.value) > 1:
        raise UserError(f"{document.where(root.value[1][0])}: a second experiment begins. Keep one in each file.")
    binder, ignored = Binder(), list[str]()
    experiment: _Experiment = binder.bind(_Experiment, [_known_part(root.value[0][1], _Experiment, ignored)])
    game = experiment.config.env_config.env_name
    if experiment.run.casefold() not in _AGENTS:
        binder.refuse(("run",), f"rlaunch has no '{experiment.run}'. Choose PPO or RandomPolicy.")
    if experiment.env.casefold() not in _FRAMES:
        binder.refuse(("env",), f"rlaunch cannot load '{experiment.env}'. {suggest(experiment.env, _FRAMES)}")
    if game.casefold() not in PROCGEN_SCORES:
        binder.refuse(
            ("config", "env_config", "env_name"), f"Procgen has no such game. {suggest(game, PROCGEN_SCORES)}"
        )
    if experiment.config.observation_filter not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        binder.refuse(("config", "observation_filter"), "RLlib has no such filter. Choose NoFilter or MeanStdFilter.")
    left_out = f" rlaunch ignores: {', '.join(dict.fromkeys(ignored))}." if ignored else ""
    tell(f"This is a starter-kit experiment.{left_out}")
    return experiment


def translate(
    root: MappingNode,
    workers: int | None,
    cores: int,
    gpus: int,
    tell: Callable[[str], object],
    given: Collection[str] = (),
) -> dict[str, Any]:
    """`workers` is the number that the command line insists on, and `given` the keys that it sets."""
    if open_keys := [key for key in grid(root) if key not in given]:
        raise UserError(
            f"{root.start_mark.name} holds a grid_search over {', '.join(open_keys)}, which is several runs. "
            f"Run them all with `rlaunch sweep {root.start_mark.name}`, or keep one value in the file."
        )
    experiment = _read(root, tell)
    config, agent = experiment.config, _AGENTS[experiment.run.casefold()]
    batch, used_gpus = fit_batch(config, workers, cores), min(math.ceil(config.num_gpus), gpus)
    tell(_code_notice(experiment))
    tell(
        f"It asks for {max(config.num_workers, 1)} worker(s) and {config.num_gpus:g} GPU(s). "
        f"Here it gets {batch.workers} and {used_gpus}."
    )
    for notice in (*_training_notices(config), *_batch_notices(config, batch)) if agent == "ppo" else ():
        tell(notice)
    options = msgspec.structs.asdict(config.env_config)
    ppo = {"epochs": config.num_sgd_iter, "minibatches": batch.minibatches}
    return {
        "description": f"The starter-kit experiment {root.value[0][0].value}",
        "workers": batch.workers,
        "steps": experiment.stop.timesteps_total,
        "target_return": experiment.stop.episode_reward_mean,
        "return_window": 100,
        "seed": config.seed,
        "gpus": ",".join(map(str, range(used_gpus))) or None,
        "checkpoints": {"keep": experiment.keep_checkpoints_num},
        "env": {
            "id": options.pop("env_name"),
            "batch": batch.envs,
            "frames": _FRAMES[experiment.env.casefold()],
            "max_steps": config.horizon,
            "procgen": options,
        },
        "agent": {
            "name": agent,
            **_network(config.model),
            "normalise": config.observation_filter != "NoFilter",
            "rollout": batch.rollout,
            "gamma": config.gamma,
            "gae_lambda": config.lambda_,
            "value_weight": config.vf_loss_coeff,
            "entropy_weight": config.entropy_coeff,
            "clip_rewards": config.clip_rewards,
            "normalise_rewards": False,
            "normalise_advantages": True,
            "ppo": ppo | {"clip": config.clip_param, "value_clip": config.vf_clip_param},
        },
        "optimizer": {"learning_rate": config.lr, "max_gradient_norm": config.grad_clip, "epsilon": 1e-8},
    }
