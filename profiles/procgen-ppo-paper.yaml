version: 1
description: PPO with the IMPALA network on Procgen, as in Cobbe et al. 2020. Wants a GPU and the extra `procgen`.
workers: 2
steps: 25_000_000
return_window: 100
patience_steps: 2_000_000
env:
  id: starpilot
  batch: 32
  frames: 1
  procgen:
    num_levels: 200
agent:
  name: ppo
  convolutions: []
  impala: [16, 32, 32]
  dense: [256]
  normalise: false
  scaled_reward_limit: 10
  rollout: 256
  gamma: 0.999
  gae_lambda: 0.95
  value_weight: 0.25
  entropy_weight: 0.01
  normalise_advantages: true
  initial_weights: glorot
  ppo:
    scale_gamma: 0.99  # the reference's reward scaler keeps its own default
    normalise_over: minibatch
    bootstrap_time_limits: false
learner:
  precision: float32
optimizer:
  learning_rate: 5e-4
