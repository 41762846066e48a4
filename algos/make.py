"""From a profile's `agent` section to an agent."""

from rlaunch.algos.agent import Agent
from rlaunch.algos.curiosity import MODULE_NAME, Curiosity
from rlaunch.algos.settings import BUILT_IN_AGENTS, AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.envs.base import Spaces


def make_agent(spaces: Spaces, settings: AgentSettings) -> Agent:
    agent = import_object(BUILT_IN_AGENTS.get(settings.name, settings.name))(spaces, settings)
    if not isinstance(agent, Agent):
        raise UserError(f"agent.name: '{settings.name}' must be a subclass of rlaunch.api.Agent.")
    if settings.curiosity.variant != "none":
        # Inside the agent, so that its own weights keep their names with curiosity and without.
        agent.add_module(MODULE_NAME, Curiosity(spaces, settings))
    return agent
