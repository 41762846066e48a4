version: 1
description: PPO on 50 levels of fruitbot with an augmentation, following its score on held-out levels.
extend: procgen-ppo
env:
  id: fruitbot
  augment: randcuts
  procgen:
    num_levels: 50
holdout:
  episodes: 30
