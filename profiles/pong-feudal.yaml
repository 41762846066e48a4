version: 1
description: FeUdal networks on Pong, tuned for a small machine.
steps: 2_000_000
patience_steps: 400_000
env:
  id: PongDeterministic-v4
  batch: 16
  size: [40, 40]
  atari_rows: pong-playfield
agent:
  name: feudal
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: []
  activation: elu
  trace: true
  gamma: 0.98
  gae_lambda: 0.88
  value_weight: 3
  normalise_advantages: true
  feudal:
    goal_size: 4
    horizon: 5
    embedding: 8
    intrinsic_weight: 0.2
    intrinsic_gamma: 0.9
    manager_rate: 0.3
    manager_lambda: 0.95
    manager_memory: 32
    distance_weight: 0.1
    random_goals: 0.5
    random_goal_steps: 15
    random_goal_half_life: 150
optimizer:
  name: soap
  learning_rate: 2.5e-3
  half_rate_step: 400_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
