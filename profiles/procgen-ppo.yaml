version: 1
description: PPO on Procgen with a network that fits a laptop. Change -e for any of the 16 games. Needs `procgen`.
steps: 3_000_000
return_window: 100
patience_steps: 500_000
env:
  id: starpilot
  batch: 16
  procgen:
    num_levels: 200
agent:
  name: ppo
  # Sprites are a few pixels wide. Small patches and pooling tell them apart far sooner than strides do.
  convolutions:
    - {channels: 16, kernel: 2, stride: 2, pool: 2}
    - {channels: 32, kernel: 3, padding: 1, pool: 2}
    - {channels: 32, kernel: 3, padding: 1}
    - {channels: 64, kernel: 3, padding: 1}
  dense: [256]
  # What is learned in one place then holds in every other.
  global_pool: true
  layer_norm: true
  scaled_reward_limit: 10
  rollout: 64
  gae_lambda: 0.88
  entropy_weight: 0.004
  # The critic teaches the shared layers to see. At the paper's 0.25, the policy's noisy gradient drowns it.
  value_weight: 5
  normalise_advantages: true
  ppo:
    epochs: 2
    minibatches: 4
    value_clip: null
    critic_lambda: 0.92
optimizer:
  name: soap
  learning_rate: 1.5e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 5
