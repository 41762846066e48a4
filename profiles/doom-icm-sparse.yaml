version: 1
description: Curiosity in MyWayHome, always starting far from the goal.
extend: doom-icm
patience_steps: 3_000_000
env:
  id: doom-sparse
