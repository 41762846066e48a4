version: 1
description: R2D2 as in SEED RL, with a smaller buffer. Wants a GPU, many actors and about 250M steps.
steps: 250_000_000
patience_steps: 50_000_000
env:
  id: PongDeterministic-v4
  batch: 8
  size: [84, 84]
  frames: 4
  atari: {max_of_frames: true, noop_starts: 30}
agent:
  name: r2d2
  convolutions:
    - {channels: 32, kernel: 8, stride: 4}
    - {channels: 64, kernel: 4, stride: 2}
    - {channels: 64, kernel: 3}
  dense: [512]
  memory: 512
  normalise: false
  rollout: 80
  gamma: 0.997
  clip_rewards: false
learner:
  batch: 64
replay:
  capacity: 1_000_000
  warm_up: 50_000
  ratio: 0.75
optimizer:
  learning_rate: 1e-4
  epsilon: 1e-3
  max_gradient_norm: 80
