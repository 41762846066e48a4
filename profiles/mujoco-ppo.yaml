description: PPO for any MuJoCo task; choose one with -e. Needs the extra 'mujoco'.
steps: 1_000_000
env: {id: HalfCheetah-v5}
agent: {name: ppo}
