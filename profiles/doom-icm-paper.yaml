version: 1
description: ICM on Doom with the settings of Pathak et al. 2017, who used 20 workers.
steps: 20_000_000
patience_steps: 4_000_000
env:
  id: doom-dense
  batch: 1
  frames: 4
agent:
  name: a3c
  convolutions:
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: []
  activation: elu
  memory: 256
  normalise: false
  # As in the paper. It also bounds the bonus.
  clip_rewards: true
  gae_lambda: 1
  reduction: sum
  curiosity:
    variant: action
optimizer:
  learning_rate: 1e-4
  epsilon: 1e-8
  max_gradient_norm: 40
server:
  gradients_per_update: 1
