"""`rlaunch export`: writes a policy as ONNX, after checking in onnxruntime that it plays as it does in torch."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnxruntime
import torch

from rlaunch.common.errors import RunError, UserError
from rlaunch.envs.make import make_env
from rlaunch.play.graph import OUTPUT_NAMES, PolicyGraph
from rlaunch.play.policy import TrainedPolicy
from rlaunch.play.trained import Trained, prepare_player
from rlaunch.runs.files import replacing

EXPORT_FORMAT = 1
CHECKED_STEPS = 50
TOLERANCE = 1e-3


class Moment(NamedTuple):
    observation: Any
    reward: float
    starts: bool


def random_play(policy: TrainedPolicy, steps: int) -> Iterator[Moment]:
    """Observations as the environment itself gives them."""
    env, random = make_env(policy.env_settings, [0], seed_globals=False), np.random.default_rng(0)
    try:
        reward, starts = 0.0, True
        for _ in range(steps):
            yield Moment(env.latest_observation(0), reward, starts)
            step = env.step(env.spaces.random_actions(random, 1))
            reward, starts = float(step.rewards[0]), bool(step.episodes)
    finally:
        env.close()


def to_onnx(policy: TrainedPolicy, sample: bool = False) -> tuple[PolicyGraph, bytes]:
    graph = PolicyGraph(policy, sample).eval()
    (first,) = random_play(policy, 1)
    example = tuple(map(torch.from_numpy, graph.inputs(first.observation).values()))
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
    )
    return graph, program.model_proto.SerializeToString()


def open_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def largest_difference(policy: TrainedPolicy, graph: PolicyGraph, session: Any) -> float:
    """Between onnxruntime's outputs and `load_policy`'s, as a share of their size where that is above 1."""
    differences, state = [], None
    for observation, reward, starts in random_play(policy, CHECKED_STEPS):
        if starts:
            policy.reset()
            state = None
        expected = policy.act(observation, greedy=True, reward=reward)
        action, outputs, state = session.run(None, graph.inputs(observation, reward, state))
        differences.append(np.abs(outputs - policy.outputs).max() / max(1, np.abs(policy.outputs).max()))
        if policy.takes_rewards and not np.allclose(action, expected, atol=TOLERANCE):
            policy.reset()  # after a sample or a tie, the two would remember different actions
            state = None
    return float(np.max(differences))


def _described(values: list[Any]) -> dict[str, Any]:
    types = {"float": "float32", "double": "float64"}
    kinds = (value.type.removeprefix("tensor(").removesuffix(")") for value in values)
    return {v.name: {"type": types.get(kind, kind), "shape": v.shape} for v, kind in zip(values, kinds, strict=True)}


def main(path: str, encoded_options: str, answer: str) -> None:
    run, options = prepare_player(path, encoded_options)
    assert options.output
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
    with replacing(Path(options.output)) as file:
        file.write(model)
    result = {
        "file": options.output,
        "env_id": policy.env_settings.id,
        "checkpoint": str(trained.path),
        "step": policy.step,
        "greedy": options.greedy,
        "inputs": _described(session.get_inputs()),
        "outputs": _described(session.get_outputs()),
        "wrappers": policy.env_settings.wrappers,
        "checked_steps": CHECKED_STEPS,
        "largest_difference": difference,
    }
    Path(answer).write_bytes(msgspec.json.encode(result))
