version: 1
description: Mario's level 1-1 from curiosity alone, with no game reward. Needs the extra `mario`.
workers: 1
threads: 1
steps: 500_000
return_window: 50
env:
  id: mario-1-1
  batch: 16
  size: [56, 40]
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  memory: 64
  layer_norm: true
  trace: true
  # As in the paper. It also bounds the bonus.
  clip_rewards: true
  rollout: 16
  gamma: 0.95
  gae_lambda: 0.8
  entropy_weight: 0.005
  value_weight: 1
  normalise_advantages: true
  curiosity:
    variant: action
    convolutions:
      - {channels: 16, kernel: 4, stride: 4}
      - {channels: 16, kernel: 4, stride: 2}
    # Mario is a few pixels, so actions are hard to guess. Features that barely move still show what is new.
    features: 64
    hidden: 128
    loss_weight: 0.1
    detach_features: true
    encoder_rate: 0.02
    # The bonus is not standardised, so that dying costs the bonus to come.
    bonus_weight: 0.03
    game_reward: false
optimizer:
  name: soap
  learning_rate: 2e-3
  half_rate_step: 300_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
