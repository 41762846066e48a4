version: 1
description: FeUdal with a bonus for rare sights, on Montezuma's Revenge with sticky actions.
workers: 1
threads: 1
steps: 1_000_000
patience_steps: 500_000
env:
  id: ALE/MontezumaRevenge-v5
  batch: 8
  size: [52, 40]
  max_steps: 2000
agent:
  name: feudal
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [128]
  layer_norm: true
  memory: 64
  trace: true
  rollout: 24
  replays: 1
  gae_lambda: 0.85
  value_weight: 2
  entropy_weight: 0.01
  normalise_advantages: true
  normalise_rewards: true
  curiosity: {count_weight: 1}
  feudal:
    goal_size: 4
    embedding: 8
    intrinsic_weight: 0.02
    intrinsic_gamma: 0.9
    manager_gamma: 0.995
    manager_rate: 0.1
    manager_lambda: 0.95
    manager_memory: 32
    # The optimizer trains the manager's own layers as fast at any weight, so these only keep it off the encoder.
    manager_weight: 0.05
    manager_value_weight: 0.5
    distance_weight: 0.003
replay: {capacity: 20_000}
optimizer:
  name: soap
  learning_rate: 1.5e-3
  half_rate_step: 1_000_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
