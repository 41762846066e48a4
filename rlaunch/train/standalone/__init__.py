"""The loop of an agent that owns its update, such as DQN or SAC: one process plays and learns in turn."""
