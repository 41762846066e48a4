description: SAC on Pendulum, as an agent that owns its update
env: {id: Pendulum-v1, batch: 8}
steps: 60000
target_return: -200
patience_steps: 30000
agent:
  name: sac:SAC
  dense: [64, 64]
  rollout: 4
  gamma: 0.98
  options:
    capacity: 100000
    warm_up: 1000
    batch: 128
    gradient_steps: 6 # after each rollout
    target_rate: 0.02
    first_temperature: 0.3
optimizer: {learning_rate: 3e-3}
