version: 1
description: A3C with curiosity in Doom's MyWayHome from 17 random starts. Needs the extra `doom`.
extend: doom-a3c
agent:
  curiosity:
    variant: action
