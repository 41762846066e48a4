from rlaunch.envs.mario import ACTIONS as ACTIONS
from rlaunch.envs.mario import REPEAT as REPEAT
