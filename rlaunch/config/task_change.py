"""Until the loader has moved."""

from rlaunch.config.agent_keys import task_change_notice as task_change_notice
