description: PPO for MiniGrid's grids of symbols; choose a task with -e. Needs the extra 'minigrid'.
steps: 200_000
return_window: 100
env: {id: "minigrid:MiniGrid-DoorKey-5x5-v0"}
agent: {name: ppo}
