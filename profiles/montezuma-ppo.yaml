version: 1
description: PPO with the bonus and the network of montezuma-feudal, but no hierarchy and no memory.
extend: montezuma-feudal
env: {batch: 16}
agent:
  name: ppo
  memory: null
  rollout: 64
  gae_lambda: 0.8
  entropy_weight: 0.01
  ppo: {epochs: 2, minibatches: 4, value_clip: null, critic_lambda: 0.93}
optimizer: {beta1: 0.9, max_gradient_norm: 5}
