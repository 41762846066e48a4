version: 1
description: Mario's level 1-1 from curiosity alone, with no game reward. Needs the extra `mario`.
extend: doom-icm
steps: 1_000_000
return_window: 20
patience_steps: 300_000
env:
  id: mario-1-1
  batch: 4
  frames: 2
agent:
  rollout: 16
  gamma: 0.95
  normalise_advantages: true
  entropy_weight: 0.01
  curiosity:
    bonus_weight: 0.05
    game_reward: false
