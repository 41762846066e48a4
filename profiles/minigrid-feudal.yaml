version: 1
description: FeUdal on one long level of MiniGrid's four rooms, from pixels. Needs the extra 'minigrid'.
extend: rooms-feudal
steps: 1_000_000
patience_steps: 600_000
env:
  batch: 10
  id: minigrid:MiniGrid-FourRooms-v0
  options: {max_steps: 200}
  wrappers:
    - minigrid.wrappers:ReseedWrapper: {seeds: [35]}  # of the first 100 levels, the one with the longest way
    - rlaunch.envs.minigrid:MapPixels: {tile_size: 2}
  size: [38, 38]
  colour: true
  frames: 1
agent:
  convolutions:
    - {channels: 8, kernel: 2, stride: 2}
  keypoints: true
  normalise: true
  rollout: 67
  feudal:
    novelty_weight: 0.005
    random_goal_steps: 15
    random_goal_half_life: 550
    manager_rate: 0.5
optimizer:
  anneal: true  # at a constant rate, the latent space warps once the agent keeps to one way
