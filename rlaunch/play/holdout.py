"""Scores each new checkpoint on Procgen levels that training never sees."""

import time

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.play.evaluate import score
from rlaunch.play.trained import Trained, prepare_player
from rlaunch.runs.records import HeldOut


def main(path: str) -> None:
    (run, options), scored = prepare_player(path), 0
    holdout = stored_profile(run).holdout
    while True:
        time.sleep(0.5)
        if max(run.saved_steps(), default=0) in (0, scored):
            continue
        try:
            trained = Trained(run, options)
        except UserError as error:  # it was replaced by a newer one as we read it
            print(error)
            continue
        scored = trained.saved.tally.step
        result = score(trained, holdout.episodes, scored, (holdout.start_level, holdout.num_levels))
        run.held_out.write(HeldOut(scored, result["mean_return"]))
        print(f"step {scored:,}  held-out return {result['mean_return']:.2f}")
