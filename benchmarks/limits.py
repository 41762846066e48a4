"""Where each loop would stop scaling: an estimate from a short run on this machine."""

import argparse
import math
import time

from common import private_home, read_meter, rlaunch, up

from rlaunch.algos.make import make_agent
from rlaunch.train.checkpoint import load_latest

LINK_BYTES_PER_SECOND = 10e9 / 8
WORKERS = (16, 64, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--profiles", nargs="+", default=["pong-feudal", "pong-vtrace", "fruitbot-augment"])
    options = parser.parse_args()
    with private_home():
        for name in options.profiles:
            run = up(name, "--workers", 2, "--set", "tensorboard=false")
            time.sleep(2)
            first, updates_before = read_meter(run), run.progress.require().updates
            time.sleep(options.seconds)
            last, updates = read_meter(run), run.progress.require().updates - updates_before
            rlaunch("down")
            saved = load_latest(run, print)
            profile, spent = saved.settings(), {key: last.cpu[key] - first.cpu[key] for key in first.cpu}
            weights = 4 * sum(p.numel() for p in make_agent(saved.spaces, profile.agent).parameters())
            working = sum(seconds for key, seconds in spent.items() if key.startswith(("worker", "actor")))
            central, loop = spent.get("ps") or spent.get("learner", 0), profile.agent.algorithm.loop
            # An exchange is a gradient, a request for actions, or one worker's part in an all-reduce.
            exchanges = {"asynchronous": updates, "synchronous": 2 * updates}.get(loop) or (
                last.step - first.step
            ) / profile.env.batch
            size = profile.env.batch * math.prod(saved.spaces.shape) if loop == "central" else weights
            costs = f"{size / 1e3:,.0f} kB, {working / exchanges * 1e3:.1f} ms of a worker"
            if central:
                costs += f", {central / exchanges * 1e3:.2f} ms of the server or learner"
            print(f"{name}: an exchange is {costs}")
            link = size * exchanges / working / LINK_BYTES_PER_SECOND
            for count in WORKERS:
                # In a ring, each link carries the gradient twice, however many workers there are.
                share = 2 * link if loop == "synchronous" else count * link
                cores = f"{count * central / working:.1f} of its cores, " if central else ""
                print(f"  {count:4} workers: {cores}{share:.0%} of 10 Gbit/s")


if __name__ == "__main__":
    main()
