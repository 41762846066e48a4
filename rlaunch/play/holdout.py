"""Scores each new checkpoint on Procgen levels that training never sees."""

import time
from pathlib import Path

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.play.evaluate import score
from rlaunch.play.trained import PlayOptions, Trained
from rlaunch.runs.records import HeldOut
from rlaunch.runs.rundir import RunDir


def main(path: str) -> None:
    run, scored = RunDir(Path(path)), 0
    holdout = stored_profile(run).holdout
    while True:
        time.sleep(0.5)
        if max(run.saved_steps(), default=0) in (0, scored):
            continue
        try:
            trained = Trained(run, PlayOptions())
        except UserError as error:  # it was replaced by a newer one as we read it
            print(error)
            continue
        scored = trained.saved.tally.step
        result = score(trained, holdout.episodes, scored, (holdout.start_level, holdout.num_levels))
        run.held_out.write(HeldOut(scored, result["mean_return"]))
        print(f"step {scored:,}  held-out return {result['mean_return']:.2f}")
