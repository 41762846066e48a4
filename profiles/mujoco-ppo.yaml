version: 1
description: PPO for any MuJoCo task; choose one with -e. Needs the extra 'mujoco'.
workers: 1
threads: 1
steps: 1_000_000
env:
  id: HalfCheetah-v5
  batch: 16
agent:
  name: ppo
  dense: [64, 64]
  activation: tanh
  normalise: running
  initial_std: 0.5
  trace: true
  rollout: 128
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0.005
  value_weight: 0.5
  normalise_advantages: true
  ppo:
    epochs: 4
    minibatches: 4
    value_clip: null
    separate_critic: true
optimizer:
  name: soap
  learning_rate: 1e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 1
