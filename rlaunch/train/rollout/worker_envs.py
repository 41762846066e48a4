"""The environments of one worker or actor. No torch here."""

from rlaunch.config.schema import Profile
from rlaunch.envs.make import derive_seeds, make_env
from rlaunch.runs.rundir import RunDir
from rlaunch.train.rollout.visits import VisitKeeper


class WorkerEnvs:
    def __init__(self, run: RunDir, profile: Profile, name: str, index: int) -> None:
        manifest, record = run.manifest(), run.record(name).read()
        # A restarted or resumed process must not replay its earlier episodes.
        life = (len(manifest.launches), record.restarts if record else 0)
        self.seed, *game_seeds = derive_seeds(profile.training_env.batch + 1, manifest.seed, index, *life)
        clip_seconds = profile.clip_every_seconds if index == 0 and manifest.tensorboard else None
        self.env = make_env(profile.training_env, game_seeds, render=clip_seconds is not None, training=True)
        self._visits = VisitKeeper(run.visits(name), self.env.games)
        self._recorder = None
        if clip_seconds:
            from rlaunch.train.reporting.video import VideoRecorder

            self._recorder = VideoRecorder(run.clips, self.env, clip_seconds)

    def observe(self, global_step: int) -> None:
        self._visits.save_if_due()
        if self._recorder:
            self._recorder.observe(global_step)
