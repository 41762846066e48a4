version: 1
description: ICM on Doom with the settings of Pathak et al. 2017, who used 20 workers.
extend: pong-a3c-classic
steps: 20_000_000
patience_steps: 4_000_000
env:
  id: doom-dense
  frames: 4
agent:
  curiosity:
    variant: action
