"""What each shipped profile has been shown to reach. docs/performance.md has the methods."""

NOT_SHOWN = "It runs, but has not been shown to learn."

SHOWN = {
    "atari": "At 1M steps it was ahead of published PPO and DQN on four games of six, with both of two seeds.",
    "cartpole-a3c": "It reaches 500, the maximum.",
    "cartpole-ppo": "It reaches 500, the maximum.",
    "cartpole-r2d2": "It reaches 500, the maximum.",
    "doom-a3c": NOT_SHOWN,
    "doom-icm": "It reached 94% success in 1.2M steps (one run).",
    "doom-icm-paper": NOT_SHOWN,
    "doom-icm-sparse": "It reached 90% success in 1.5M steps (one run).",
    "doom-icm-very-sparse": "It reached 80% success within 1.7M steps, on three seeds of three.",
    "fruitbot-augment": "It scored 0.3 on held-out levels at 1M steps, less than with no augmentation (one run).",
    "mario-icm": "It crossed 33% to 36% of the level after 500,000 steps (three seeds).",
    "mario-icm-paper": NOT_SHOWN,
    "maze-icm": "It reached 80% success on five seeds of five.",
    "minigrid-feudal": "It solved its level on four seeds of five.",
    "minigrid-ppo": "It reached 0.9 on DoorKey-5x5 within 29,000 steps, on three seeds of three.",
    "montezuma-feudal": (
        "It reached 350, which takes the key and a door, within 350,000 steps on three seeds of three. "
        "At 5M steps, two seeds scored 355 and 400."
    ),
    "montezuma-ppo": "It reached 350, which takes the key and a door, within 400,000 steps on three seeds of three.",
    "montezuma-feudal-paper": NOT_SHOWN,
    "mujoco-ppo": "It scored 5,444 on HalfCheetah, 2,989 on Hopper and 3,502 on Walker2d at 1M steps (three seeds).",
    "pendulum-ppo": "It reached -200 within 59,000 steps, on three seeds of three.",
    "pong-a3c": "It scored 13.9 at 2M steps, where published PPO has 10.9 (one run).",
    "pong-a3c-classic": NOT_SHOWN,
    "pong-feudal": "It scored 12.0 to 14.3 at 1.4M steps (three seeds), where published PPO has 10.9 at 2M.",
    "pong-r2d2": "It reached +18 in 0.69M steps (one run).",
    "pong-r2d2-paper": NOT_SHOWN,
    "pong-vtrace": "It reached +18 within 1.2M steps, on two seeds of two.",
    "procgen-ppo": "It scored 9.7 on starpilot at 1M steps and 13.4 on fruitbot at 1.5M, held out (one run each).",
    "procgen-ppo-paper": (
        "It scored 6.35 on starpilot at 1M of its 25M steps, where published runs have 7.1 to 7.6 (one run)."
    ),
    "rooms-feudal": "It solved the rooms on five seeds of five.",
    "walk-feudal": "It reached its target of 0.8 in 76,000 steps (one run).",
}
