version: 1
description: FeUdal networks on Pong, tuned for a small machine. Change -e for any Atari game.
extend: pong-a3c
agent:
  name: feudal
  feudal:
    goal_size: 16
    embedding: 8
    horizon: 10
    manager_gamma: 0.99
    manager_weight: 0.1
    intrinsic_gamma: 0.9
    intrinsic_weight: 0.02
