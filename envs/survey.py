from rlaunch.envs.make import survey as survey
