version: 1
description: A3C in Doom's MyWayHome from 17 random starts, with no curiosity. Needs the extra `doom`.
extend: doom-icm
agent:
  curiosity:
    variant: none
