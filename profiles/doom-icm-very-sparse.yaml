version: 1
description: Curiosity in MyWayHome, always starting in the room furthest from the goal.
extend: doom-icm
steps: 5_000_000
patience_steps: 3_000_000
env:
  id: doom-very-sparse
