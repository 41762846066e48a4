"""`rlaunch export`: a policy's whole step as an ONNX graph, checked in onnxruntime against torch.

The graph repeats the preprocessing of envs/observations.py in torch. Pictures come out equal to the last bit.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from rlaunch.algos.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from rlaunch.common.errors import RunError, UserError
from rlaunch.envs.augment import ROBOT_COLOURS, ROBOT_ROWS
from rlaunch.envs.make import make_env
from rlaunch.envs.observations import (
    ChoiceReader,
    FlatteningReader,
    GridReader,
    ImageReader,
    MaskReader,
    PlaneReader,
    Reader,
)
from rlaunch.play.policy import Trained, TrainedPolicy, prepare_player
from rlaunch.runs.files import replacing

EXPORT_FORMAT = 1
CHECKED_STEPS = 50
TOLERANCE = 1e-3
OUTPUT_NAMES = ["action", "outputs", "next_state"]
_TINY = 1e-7
# Pillow computes with whole numbers, scaled by these powers of two.
_LUMINANCE, _LUMINANCE_ONE = (19595, 38470, 7471), 2**16
_REDUCE_ONE, _RESIZE_ONE = 2**24, 2**22


def _quotient(values: Tensor, divisor: int) -> Tensor:
    return torch.div(values, divisor, rounding_mode="trunc")


def _windows(length: int, shrunk: int) -> Tensor:
    """`[shrunk, length]`: 1 for each pixel that Pillow's box filter averages."""
    weights = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, shrunk), Image.Resampling.BOX)
    return torch.from_numpy(np.asarray(weights) > 0).float()


class Shrink(nn.Module):
    """`observations.shrink` for whole numbers `[channels, height, width]`."""

    def __init__(self, source: tuple[int, int], size: tuple[int, int]) -> None:
        super().__init__()
        self.rows, self.columns = (nn.Buffer(_windows(*sides)) for sides in zip(source, size, strict=True))
        self.row_weights, self.column_weights = (
            nn.Buffer((_RESIZE_ONE / windows.double().sum(1) + 0.5).long()) for windows in (self.rows, self.columns)
        )
        divides = source[0] % size[0] == 0 and source[1] % size[1] == 0
        self._area = source[0] // size[0] * (source[1] // size[1]) if divides else None

    def forward(self, images: Tensor) -> Tensor:
        sums = images.float() @ self.columns.T
        if self._area:
            weight = int(np.float32(_REDUCE_ONE) / np.float32(self._area))
            return _quotient(((self.rows @ sums).long() + self._area // 2) * weight, _REDUCE_ONE)
        narrow = _quotient(sums.long() * self.column_weights + _RESIZE_ONE // 2, _RESIZE_ONE)
        sums = self.rows @ narrow.float()
        return _quotient(sums.long() * self.row_weights[:, None] + _RESIZE_ONE // 2, _RESIZE_ONE)


def _arranged(reader: PlaneReader, value: Tensor) -> Tensor:
    return value.permute(reader.order).reshape([reader.length(axis) for axis in "hwnc"])


class ImagePart(nn.Module):
    def __init__(self, reader: ImageReader) -> None:
        super().__init__()
        self._reader, self._rows = reader, slice(*reader.rows or (None,))
        self.shrink = Shrink((len(range(reader.length("h"))[self._rows]), reader.length("w")), reader.size)

    def forward(self, value: Tensor) -> Tensor:
        pictures, grey = _arranged(self._reader, value.long())[self._rows], self._reader.grey
        if grey == "luminance":
            weighted = (pictures * pictures.new_tensor(_LUMINANCE)).sum(3)
            pictures = _quotient(weighted + _LUMINANCE_ONE // 2, _LUMINANCE_ONE)
        elif grey == "mean":
            pictures = _quotient(pictures.sum(3), pictures.shape[3])
        elif grey == "green":
            pictures = pictures[..., 1]
        return self.shrink(pictures.flatten(2).permute(2, 0, 1)).permute(1, 2, 0).float()


class Part(nn.Module):
    """Any reader's `read`, with a result in float32."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        if isinstance(reader, FlatteningReader):
            raise UserError(
                f"The observation {reader.name} is of a space that has no fixed arrays, so it cannot be exported. "
                "Use rlaunch.api.load_policy, or train inside gymnasium.wrappers:FlattenObservation."
            )
        self._reader = reader
        self.image = ImagePart(reader) if isinstance(reader, ImageReader) else None

    def forward(self, value: Tensor) -> Tensor:
        reader = self._reader
        if self.image:
            return self.image(value)
        if isinstance(reader, MaskReader):
            parts = (value.flatten() != 0).float().split(list(reader.choices))
            return torch.cat([part + (1 - part.max()) for part in parts])
        if isinstance(reader, ChoiceReader):
            choices = zip(value.flatten(), reader.starts, reader.counts, strict=True)
            return torch.cat([torch.arange(start, start + count) == chosen for chosen, start, count in choices]).float()
        if isinstance(reader, GridReader):
            cells = _arranged(reader, value.float()).flatten(2)
            return (cells - reader.lowest).clamp(0, reader.symbols - 1) if reader.symbols else cells
        return value.float().reshape(reader.part.shape)


def recenter(image: Tensor) -> Tensor:
    """`env.augment: recenter` for one `[height, width, channels]`."""
    width, band = image.shape[1], image[ROBOT_ROWS, :, -3:].long()
    colours = (band * band.new_tensor([1 << 16, 1 << 8, 1])).sum(-1)
    matches = (colours[..., None] == colours.new_tensor(ROBOT_COLOURS)).long().sum((0, 2))
    total, found = (matches * torch.arange(width)).sum(), matches.sum()
    column = torch.where(found > 0, torch.div(total, found.clamp(min=1), rounding_mode="trunc"), width // 2)
    sources = torch.arange(2 * width) - width + column
    return image.index_select(1, sources.clamp(0, width - 1)) * ((sources >= 0) & (sources < width))[:, None]


def _uniform_like(values: Tensor) -> Tensor:
    return torch.rand_like(values).clamp(_TINY, 1 - _TINY)


class PolicyGraph(nn.Module):
    """Takes each part of one observation, its action mask, the last reward if the agent reads it, and the state.

    The state is one float32 vector, all zero at an episode's start. It holds a flag that the episode is under way,
    the earlier frames, the last action where the agent reads it, and the agent's own state.
    """

    def __init__(self, policy: TrainedPolicy, sample: bool) -> None:
        super().__init__()
        self._policy, self._sample, self.agent = policy, sample, policy.agent
        self._readers, spaces = policy.observer.readers, policy.agent.spaces
        self.parts = nn.ModuleList(map(Part, self._readers))
        own = [reader.part for reader in self._readers]
        frame = (sum(part.size for part in own),) if policy.observer.is_packed else own[0].shape
        self._first_state = [part.detach().clone() for part in policy.agent.initial_state(1)]
        self._shapes = {
            "under_way": (1,),
            **({"frames": (*frame[:-1], frame[-1] * (policy.frames - 1))} if policy.frames > 1 else {}),
            **({"action": (1, *spaces.action_shape)} if policy.agent.remembers else {}),
            **{f"agent {index}": tuple(part.shape) for index, part in enumerate(self._first_state)},
        }
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        # In float64, as in training: a bound that float32 cannot hold would be rounded to outside the space.
        self._mapping = [torch.from_numpy(part) for part in policy.action_space.mapping]
        names = [f"observation.{reader.name}" if reader.key else "observation" for reader in self._readers]
        names[-1] = "action_mask" if policy.observer.takes_mask else names[-1]
        self.input_names = [*names, *["reward"] * policy.takes_rewards, "state"]

    def inputs(self, observation: Any, reward: float = 0.0, state: Any = None, mask: Any = None) -> dict[str, Any]:
        """As arrays, by name."""
        observer = self._policy.observer
        mask = observer.mask.read(mask) if observer.mask and observer.takes_mask else None
        given = zip(self._readers, observer.values(observation, mask), strict=True)
        values = [np.array(value, reader.dtype).reshape(reader.shape) for reader, value in given]
        values += [np.array(reward, np.float32)] * self._policy.takes_rewards
        values.append(np.zeros(sum(self._sizes), np.float32) if state is None else state)
        return dict(zip(self.input_names, values, strict=True))

    def _perturbed(self, outputs: Tensor) -> Tensor:
        """Outputs whose greedy action is a sample of the given ones."""
        distribution, epsilon = self.agent.action_distribution, self.agent.epsilon
        if epsilon is not None:
            return torch.where(torch.rand_like(outputs[:, :1]) < epsilon, torch.rand_like(outputs), outputs)
        if isinstance(distribution, Gaussian):
            means, log_stds = outputs.chunk(2, -1)
            return torch.cat([means + log_stds.exp() * torch.randn_like(means), log_stds], -1)
        if isinstance(distribution, Bernoulli):
            uniform = _uniform_like(outputs)
            return outputs + uniform.log() - (1 - uniform).log()
        if isinstance(distribution, Categorical | MultiCategorical):
            return outputs - (-_uniform_like(outputs).log()).log()
        raise UserError(f"A {type(distribution).__name__} cannot be sampled in an exported file. Leave --sample out.")

    def _native(self, action: Tensor) -> Tensor:
        space, (scale, offset, low, high) = self._policy.action_space, self._mapping
        values = torch.minimum(torch.maximum(action.flatten().double() * scale + offset, low), high)
        values = values if space.dtype.startswith("float") else values.round()
        return values.to(getattr(torch, space.dtype)).reshape(space.shape)

    def _agent_state(self, kept: dict[str, Tensor], starts: Tensor, reward: Tensor) -> tuple[Tensor, ...]:
        agent, settings = self.agent, self.agent.settings
        state = tuple(kept[f"agent {index}"].to(first.dtype) for index, first in enumerate(self._first_state))
        if agent.remembers:
            rewards = (reward.clamp(-1, 1) if settings.clip_rewards else reward)[None] * settings.reward_scale
            actions = kept["action"] if agent.spaces.action_kind == "box" else kept["action"].long()
            state = agent.remember(state, actions, rewards)  # type: ignore[arg-type]
        return tuple(torch.where(starts[0], *pair) for pair in zip(self._first_state, state, strict=True))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy, agent = self._policy, self.agent
        pieces = zip(self._shapes.items(), inputs[-1].split(self._sizes), strict=True)
        kept = {name: piece.reshape(shape) for (name, shape), piece in pieces}
        starts = kept["under_way"] == 0

        read = [part(value) for part, value in zip(self.parts, inputs, strict=False)]
        stack = frame = torch.cat([part.flatten() for part in read]) if policy.observer.is_packed else read[0]
        if policy.frames > 1:
            earlier = torch.where(starts[0], torch.cat([frame] * (policy.frames - 1), -1), kept["frames"])
            stack = torch.cat([earlier, frame], -1)
        seen = recenter(stack) if policy.env_settings.augment == "recenter" else stack
        seen = seen.to(torch.uint8) if agent.spaces.is_image else seen

        reward = inputs[-2] if policy.takes_rewards else torch.zeros(())
        outputs, state = agent.act(seen[None], starts, self._agent_state(kept, starts, reward))
        outputs = outputs[:, : agent.action_distribution.size]
        scores = self._perturbed(outputs) if self._sample else outputs
        if policy.observer.mask:
            scores = torch.where(read[-1] > 0, scores, -math.inf)
        action = agent.action_distribution.mode(scores)

        after = {"under_way": torch.ones(1), "frames": stack[..., frame.shape[-1] :], "action": action}
        after |= {f"agent {index}": part for index, part in enumerate(state)}
        return self._native(action), outputs[0], torch.cat([after[name].flatten().float() for name in self._shapes])


class Moment(NamedTuple):
    observation: Any
    reward: float
    starts: bool
    mask: Any


def random_play(policy: TrainedPolicy, steps: int) -> Iterator[Moment]:
    """Observations as the environment itself gives them."""
    env = make_env(policy.env_settings, [0], seed_globals=False, state=policy.wrapper_state)
    random = np.random.default_rng(0)
    try:
        reward, starts = 0.0, True
        for _ in range(steps):
            yield Moment(env.latest_observation(0), reward, starts, getattr(env.envs[0], "mask", None))
            step = env.step(env.random_actions(random))
            reward, starts = float(step.rewards[0]), bool(step.episodes)
    finally:
        env.close()


def to_onnx(policy: TrainedPolicy, sample: bool = False) -> tuple[PolicyGraph, bytes]:
    graph = PolicyGraph(policy, sample).eval()
    (first,) = random_play(policy, 1)
    example = tuple(map(torch.from_numpy, graph.inputs(first.observation, mask=first.mask).values()))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could also translate
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph, example, dynamo=True, verbose=False, input_names=graph.input_names, output_names=OUTPUT_NAMES
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        if isinstance(cause, UserError):
            raise cause from None
        raise UserError(
            f"torch cannot export {policy.agent.settings.name}: {str(cause).strip().partition(chr(10))[0][:300]}\n"
            "Its `act` and `remember` must use only torch operations, and never branch on a tensor's values. "
            "rlaunch.api.load_policy has no such limit."
        ) from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        format=str(EXPORT_FORMAT),
        env_id=policy.env_settings.id,
        agent=policy.agent.settings.name,
        step=str(policy.step),
        wrapper_state=json.dumps(policy.wrapper_state),
    )
    return graph, program.model_proto.SerializeToString()


def open_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def largest_difference(policy: TrainedPolicy, graph: PolicyGraph, session: Any) -> float:
    """Between onnxruntime's outputs and `load_policy`'s, as a share of their size where that is above 1."""
    differences, state = [], None
    for observation, reward, starts, mask in random_play(policy, CHECKED_STEPS):
        if starts:
            policy.reset()
            state = None
        expected = policy.act(observation, greedy=True, reward=reward, mask=mask)
        action, outputs, state = session.run(None, graph.inputs(observation, reward, state, mask))
        differences.append(np.abs(outputs - policy.outputs).max() / max(1, np.abs(policy.outputs).max()))
        if policy.agent.remembers and not np.allclose(action, expected, atol=TOLERANCE):
            policy.reset()  # after a sample or a tie, the two would remember different actions
            state = None
    return float(np.max(differences))


def _described(values: list[Any]) -> dict[str, Any]:
    types = {"float": "float32", "double": "float64"}
    kinds = (value.type.removeprefix("tensor(").removesuffix(")") for value in values)
    return {v.name: {"type": types.get(kind, kind), "shape": v.shape} for v, kind in zip(values, kinds, strict=True)}


def export(path: str, given: dict[str, Any], target: str) -> dict[str, Any]:
    run, options = prepare_player(path, given)
    trained = Trained(run, options)
    policy = TrainedPolicy(trained)
    graph, model = to_onnx(policy, sample=not options.greedy)
    session = open_session(model)
    difference = largest_difference(policy, graph, session)
    if not difference <= TOLERANCE:
        raise RunError(
            f"Nothing was written, since onnxruntime's outputs differ from torch's by {difference:.2g}. The agent's "
            "`act` may keep state outside its `state`, or draw random numbers. Use rlaunch.api.load_policy instead."
        )
    with replacing(Path(target)) as file:
        file.write(model)
    return {
        "file": target,
        "env_id": policy.env_settings.id,
        "checkpoint": str(trained.path),
        "step": policy.step,
        "greedy": options.greedy,
        "inputs": _described(session.get_inputs()),
        "outputs": _described(session.get_outputs()),
        "wrappers": policy.env_settings.wrappers,
        "wrappers_with_state": list(policy.wrapper_state),
        "notes": trained.notes,
        "checked_steps": CHECKED_STEPS,
        "largest_difference": difference,
    }
