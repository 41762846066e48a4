version: 1
description: Curiosity in MyWayHome, always starting in the room furthest from the goal.
extend: doom-icm-sparse
steps: 5_000_000
env:
  id: doom-very-sparse
