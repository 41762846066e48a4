version: 1
description: ICM on Mario with no game reward, with the settings of Pathak et al. 2017.
extend: doom-icm-paper
env:
  id: mario-1-1
agent:
  curiosity:
    game_reward: false
