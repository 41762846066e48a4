description: PPO on Pendulum. A quick test of continuous actions.
steps: 150_000
target_return: -200
return_window: 50
patience_steps: 100_000
env: {id: Pendulum-v1}
agent: {name: ppo}
