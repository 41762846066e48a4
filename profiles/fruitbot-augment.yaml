version: 1
description: PPO on 50 levels of fruitbot with an augmentation, following its score on held-out levels.
steps: 3_000_000
return_window: 100
patience_steps: 500_000
env:
  id: fruitbot
  batch: 16
  # One frame and a smaller network than procgen-ppo's halve the cost of a sweep over augmentations.
  frames: 1
  procgen:
    num_levels: 50
  augment: randcuts
agent:
  name: ppo
  convolutions:
    - {channels: 16, kernel: 2, stride: 2, pool: 2}
    - {channels: 16, kernel: 3, padding: 1, pool: 2}
    - {channels: 32, kernel: 3, padding: 1, pool: 2}
  dense: [256]
  scaled_reward_limit: 10
  rollout: 64
  gae_lambda: 0.9
  value_weight: 5
  normalise_advantages: true
  ppo:
    epochs: 2
    minibatches: 4
    value_clip: null
optimizer:
  name: soap
  learning_rate: 2e-3
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 5
holdout:
  episodes: 30
