"""IMPALA's actor-critic (Espeholt et al. 2018, arXiv 1802.01561): A3C, corrected for an older acting policy."""

from rlaunch.algos.a3c import A3C


class VTrace(A3C):
    traceable = True
    _is_off_policy = True
