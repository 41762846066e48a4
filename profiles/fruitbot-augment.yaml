version: 1
description: PPO on 50 levels of fruitbot with an augmentation, following its score on held-out levels.
extend: procgen-ppo
# One frame and a smaller network halve the cost of a sweep over augmentations.
env:
  id: fruitbot
  frames: 1
  augment: randcuts
  procgen:
    num_levels: 50
agent:
  convolutions:
    - {channels: 16, kernel: 2, stride: 2, pool: 2}
    - {channels: 16, kernel: 3, padding: 1, pool: 2}
    - {channels: 32, kernel: 3, padding: 1, pool: 2}
  global_pool: false
  layer_norm: false
  gae_lambda: 0.9
  entropy_weight: 0.01
  ppo:
    critic_lambda: null
optimizer:
  learning_rate: 2e-3
  anneal: false
holdout:
  episodes: 30
