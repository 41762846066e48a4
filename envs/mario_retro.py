from rlaunch.envs.mario import console as console
