version: 1
description: A3C in Doom's MyWayHome from 17 random starts, with no curiosity. Needs the extra `doom`.
extend: pong-a3c
steps: 4_000_000
return_window: 50
patience_steps: 1_000_000
env:
  id: doom-dense
  batch: 12
  frames: 1
agent:
  gamma: 0.98
  gae_lambda: 0.9
  entropy_weight: 0.03
  curiosity:
    convolutions:
      - {channels: 16, kernel: 4, stride: 4}
      - {channels: 16, kernel: 4, stride: 2}
    hidden: 128
    loss_weight: 1
    detach_features: true
    standardise_bonus: true
    bonus_weight: 0.002
optimizer:
  learning_rate: 1e-3
