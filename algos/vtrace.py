"""IMPALA's actor-critic (Espeholt et al. 2018, arXiv 1802.01561): A3C, corrected for an older acting policy."""

from torch import Tensor

from rlaunch.algos import losses
from rlaunch.algos.a3c import A3C
from rlaunch.algos.rollout import Rollout


class VTrace(A3C):
    traceable = True

    def _advantages(self, rollout: Rollout, logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        assert rollout.outputs is not None
        settings, distribution = self.settings, self.action_distribution
        acted = distribution.log_probability(rollout.outputs[..., : distribution.size], rollout.actions)
        ratio = (distribution.log_probability(logits, rollout.actions) - acted).exp()
        rho, c = ratio.clamp(max=settings.vtrace.rho_clip), ratio.clamp(max=settings.vtrace.trace_clip)
        discounts = settings.gamma * ~rollout.starts[1:]
        return losses.vtrace(rollout.rewards, values, discounts, rollout.truncated, rho, c, settings.gae_lambda)
