description: PPO for any Atari game, with sticky actions and the whole screen. Choose one with -e ALE/Breakout-v5.
threads: 1
steps: 1_000_000
patience_steps: 400_000
env: {id: ALE/Pong-v5}
agent: {name: ppo}
