description: Double DQN on CartPole, as an agent that owns its update
env: {id: CartPole-v1, batch: 8}
steps: 200000
target_return: 400
agent:
  name: dqn:DQN
  dense: [64, 64]
  rollout: 8
  gamma: 0.98
  options:
    capacity: 100000
    warm_up: 1000
    batch: 128
    gradient_steps: 12 # after each rollout; the target network is then copied
    exploration_steps: 8000
    final_epsilon: 0.02
optimizer: {learning_rate: 1e-3}
