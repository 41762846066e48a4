from rlaunch.envs.families import Family as Family
from rlaunch.envs.families import Survey as Survey
