version: 1
description: Mario's level 1-1 from curiosity alone, with no game reward. Needs the extra `mario`.
extend: doom-icm
steps: 1_000_000
return_window: 20
patience_steps: 300_000
env:
  id: mario-1-1
  batch: 8
  frames: 2
agent:
  rollout: 10
  gamma: 0.95
  gae_lambda: 0.9
  value_weight: 0.5
  normalise_advantages: true
  entropy_weight: 0.01
  curiosity:
    # Mario is a few pixels, so actions are hard to guess. Features that barely move still show what is new.
    features: 64
    detach_features: true
    forward_share: 0.2
    encoder_rate: 0.1
    standardise_bonus: false  # so that dying costs the bonus to come
    bonus_weight: 0.03
    game_reward: false
