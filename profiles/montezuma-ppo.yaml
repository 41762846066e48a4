version: 1
description: PPO with the bonus and the encoder of montezuma-feudal, but no hierarchy and no memory.
workers: 1
threads: 1
steps: 1_000_000
patience_steps: 500_000
env:
  id: ALE/MontezumaRevenge-v5
  batch: 16
  size: [52, 40]
  max_steps: 2000
agent:
  name: ppo
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [128]
  layer_norm: true
  trace: true
  rollout: 64
  gae_lambda: 0.8
  value_weight: 2
  normalise_advantages: true
  curiosity: {count_weight: 1}
  ppo: {epochs: 2, minibatches: 4, value_clip: null, critic_lambda: 0.93}
optimizer:
  name: soap
  learning_rate: 2e-3
  half_rate_step: 1_000_000
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 5
