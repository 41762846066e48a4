version: 1
description: FeUdal networks on Pong with sticky actions and the whole screen, tuned for a small machine.
steps: 1_400_000
patience_steps: 600_000
env:
  id: ALE/Pong-v5
  batch: 10
  size: [42, 40]
  frames: 2
agent:
  name: feudal
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [128]
  layer_norm: true
  memory: 64
  trace: true
  rollout: 32
  replays: 2
  vtrace: {rho_clip: 1.5}
  gamma: 0.98
  gae_lambda: 0.85
  value_weight: 0.4
  entropy_weight: 0.0015
  feudal:
    goal_size: 4
    horizon: 5
    embedding: 8
    # The paddle lags behind the buttons, so the frames alone do not say where it will be.
    last_action: true
    intrinsic_weight: 0.003
    intrinsic_gamma: 0.9
    manager_rate: 0.03
    manager_lambda: 0.95
    manager_memory: 32
    # The optimizer trains the manager's own layers as fast at any weight, so these only keep it off the encoder.
    manager_weight: 0.05
    manager_value_weight: 0.1
    distance_weight: 0.0003
replay: {capacity: 60_000}
optimizer:
  name: soap
  learning_rate: 1.2e-3
  anneal: true
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 0.3
