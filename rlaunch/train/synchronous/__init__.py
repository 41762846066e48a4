"""The loop of PPO: all workers play and learn in step."""
