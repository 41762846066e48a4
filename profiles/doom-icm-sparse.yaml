version: 1
description: Curiosity in MyWayHome, always starting far from the goal.
extend: doom-icm
patience_steps: 3_000_000
# This start takes a larger network and fewer features. With doom-icm's, one run had not solved it after 2.2M steps.
env:
  id: doom-sparse
  batch: 12
  size: [40, 40]
agent:
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: []
  layer_norm: false
  memory: 128
  curiosity:
    convolutions:
      - {channels: 16, kernel: 4, stride: 4}
      - {channels: 16, kernel: 4, stride: 2}
    hidden: 128
    features: 32
    # Much more, and these few features collapse before the inverse model has learned anything.
    forward_share: 0.03
