from rlaunch.envs.base import ActionSpace as ActionSpace
