version: 1
description: PPO for any Atari game, with sticky actions and the whole screen. Choose one with -e ALE/Breakout-v5.
workers: 1
threads: 1
steps: 1_000_000
patience_steps: 400_000
env:
  id: ALE/Pong-v5
  batch: 16
  size: [70, 80]
  frames: 3
  stagger: 3200
  atari: {max_of_frames: true, noop_starts: 30, life_signal: true}
agent:
  name: ppo
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [256]
  activation: relu
  layer_norm: true
  normalise: true
  trace: true
  scaled_reward_limit: 10
  rollout: 64
  gamma: 0.99
  gae_lambda: 0.8
  entropy_weight: 0.01
  value_weight: 2
  normalise_advantages: true
  ppo:
    epochs: 2
    minibatches: 4
    value_clip: null
    critic_lambda: 0.93
    random_preferences: 3
learner:
  precision: float32
optimizer:
  name: soap
  learning_rate: 2e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 5
