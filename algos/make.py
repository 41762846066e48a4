"""From a profile's `agent` section to an agent."""

from msgspec.structs import replace

from rlaunch.algos.agent import Agent
from rlaunch.algos.algorithms import ALGORITHMS, DEFAULT, nearest_parent
from rlaunch.algos.curiosity import MODULE_NAME, Curiosity
from rlaunch.algos.settings import BUILT_IN_AGENTS, AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs.base import Spaces


def make_agent(spaces: Spaces, settings: AgentSettings) -> Agent:
    if not settings.is_built_in and settings.trains_as != "ppo":  # a user's class takes `memory` for a number
        settings = replace(settings, memory=settings.memory_size)
    agent = import_object(BUILT_IN_AGENTS.get(settings.name, settings.name))(spaces, settings)
    if not isinstance(agent, Agent):
        raise UserError(f"agent.name: '{settings.name}' must be a subclass of rlaunch.api.Agent.")
    if settings.curiosity.variant != "none":
        # Inside the agent, so that its own weights keep their names with curiosity and without.
        agent.add_module(MODULE_NAME, Curiosity(spaces, settings))
    return agent


def _is_users(agent: Agent, method: str) -> bool:
    module = getattr(getattr(type(agent), method, None), "__module__", __name__)
    return not module.startswith("rlaunch.")


def check_trainable(agent: Agent) -> None:
    """Refuse a user's class that its loop cannot train, or whose way of learning the loop would ignore."""
    settings, parent = agent.settings, nearest_parent(type(agent)) or DEFAULT
    if settings.is_built_in:
        return
    algorithm, its_loop = settings.algorithm, ALGORITHMS[parent].loop
    lacks_loss = type(agent).loss is Agent.loss
    if not isinstance(agent, import_object(algorithm.agent)) or (algorithm.loop != its_loop and lacks_loss):
        raise UserError(
            f"{settings.name} cannot train as '{settings.trains_as or DEFAULT}', since it inherits from '{parent}'. "
            f"Add --set agent.trains_as={parent}."
        )
    if algorithm.hook == "loss" and lacks_loss:
        raise UserError(
            f"{settings.name} has no `loss`. Define it, or subclass rlaunch.api.StandaloneAgent and define `update`."
        )
    if algorithm.hook != "loss" and _is_users(agent, "loss") and not _is_users(agent, algorithm.hook):
        raise UserError(
            f"{settings.name} defines `loss`, which the {algorithm.loop} loop never calls. Define `{algorithm.hook}` "
            f"instead, or add --set agent.trains_as={DEFAULT}."
        )
    inherited = getattr(import_object(algorithm.agent), algorithm.hook)
    if algorithm.is_base and getattr(type(agent), algorithm.hook) is inherited:
        raise UserError(f"{settings.name} has no `{algorithm.hook}`, which the {algorithm.loop} loop calls. Define it.")
