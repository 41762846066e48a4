version: 1
description: FeUdal on one long level of MiniGrid's four rooms, from pixels. Needs the extra 'minigrid'.
workers: 1
threads: 1
steps: 1_000_000
return_window: 100
patience_steps: 600_000
env:
  id: minigrid:MiniGrid-FourRooms-v0
  batch: 10
  size: [38, 38]
  frames: 1
  options: {max_steps: 200}
  colour: true
  # Of the first 100 levels, 35 has the longest way.
  wrappers:
    - minigrid.wrappers:ReseedWrapper: {seeds: [35]}
    - rlaunch.envs.minigrid:MapPixels: {tile_size: 2}
agent:
  name: feudal
  convolutions:
    - {channels: 8, kernel: 2, stride: 2}
  dense: [64, 64]
  memory: 32
  keypoints: true
  trace: true
  rollout: 67
  gae_lambda: 0.8
  entropy_weight: 0.02
  value_weight: 1
  feudal:
    goal_size: 3
    embedding: 8
    intrinsic_weight: 0.5
    intrinsic_gamma: 0.85
    manager_weight: 10
    manager_rate: 0.5
    manager_lambda: 0.97
    manager_value_weight: 10
    manager_memory: 32
    game_weight: 0
    distance_weight: 0.1
    novelty_weight: 0.005
    random_goals: 1
    random_goal_steps: 15
    random_goal_half_life: 550
optimizer:
  name: soap
  learning_rate: 2e-3
  # At a constant rate, the latent space warps once the agent keeps to one way.
  anneal: true
  epsilon: 1e-7
  max_gradient_norm: 50
