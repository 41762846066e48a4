version: 1
description: A3C as in OpenAI's universe-starter-agent, one game a worker. A slow baseline.
steps: 10_000_000
patience_steps: 2_000_000
env:
  id: PongDeterministic-v4
  batch: 1
  atari_rows: pong-playfield
  size: [42, 42]
  frames: 1
agent:
  name: a3c
  convolutions:
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  dense: []
  memory: 256
  normalise: false
  rollout: 20
  gamma: 0.99
  gae_lambda: 1
  value_weight: 0.25
  entropy_weight: 0.01
  reduction: sum
server:
  gradients_per_update: 1
optimizer:
  name: adam
  learning_rate: 1e-4
  epsilon: 1e-8
  max_gradient_norm: 40
