version: 1
description: Mario's level 1-1 from curiosity alone, with no game reward. Needs the extra `mario`.
extend: doom-icm
workers: 1
threads: 1
steps: 500_000
return_window: 50
patience_steps: 300_000
env:
  id: mario-1-1
  batch: 16
  size: [56, 40]
  frames: 2
agent:
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [128]
  rollout: 16
  gamma: 0.95
  gae_lambda: 0.8
  value_weight: 1
  normalise_advantages: true
  entropy_weight: 0.005
  curiosity:
    convolutions:
      - {channels: 16, kernel: 4, stride: 4}
      - {channels: 16, kernel: 4, stride: 2}
    hidden: 128
    # Mario is a few pixels, so actions are hard to guess. Features that barely move still show what is new.
    features: 64
    detach_features: true
    encoder_rate: 0.02
    standardise_bonus: false  # so that dying costs the bonus to come
    bonus_weight: 0.03
    game_reward: false
optimizer:
  learning_rate: 2e-3
  half_rate_step: 300_000
