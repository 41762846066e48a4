"""Many workers on few cores, the server's capacity, memory for each worker, and the time to the first step."""

import argparse
import time

import torch
from common import cpu_seconds, measure_speed, private_home, processes_of, rlaunch, up

from rlaunch.algos.make import make_agent
from rlaunch.config.stored import stored_profile
from rlaunch.machine.cores import usable_core_count
from rlaunch.runs.rundir import RunDir
from rlaunch.train.checkpoint import load_latest
from rlaunch.train.transport import ClientEnd, Gradient, Weights, server_address

MIB = 2**20


def server_capacity(run: RunDir, seconds: float) -> float:
    """Gradients for each CPU-second of the server, sent by a client that plays no game."""
    saved = load_latest(run, print)
    assert saved
    size = sum(parameter.numel() for parameter in make_agent(saved.spaces, saved.settings().agent).parameters())
    end = ClientEnd(server_address(run, stored_profile(run)), run.token.require(), Weights)
    server, gradients, count = processes_of(run)["ps"], torch.randn(50, size).numpy(), 0
    reply, _ = end.exchange((Gradient(999, 0), None), (Gradient(999, 0), None), None)
    cpu_before, deadline = cpu_seconds(server), time.monotonic() + seconds
    while time.monotonic() < deadline:
        request, count = Gradient(999, reply.serial + 1, reply.server, reply.version), count + 1
        reply, _ = end.exchange((request, gradients[count % len(gradients)].data), (request, None), None)
    end.close()
    return count / (cpu_seconds(server) - cpu_before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="pong-a3c")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--workers", type=int, nargs="+", default=[usable_core_count(), 8])
    parser.add_argument("--gpus", help="passed on to `rlaunch up`")
    options = parser.parse_args()
    speeds = []
    with private_home():
        for workers in options.workers:
            began = time.time()
            run = up(options.profile, "--workers", workers, *(["--gpus", options.gpus] if options.gpus else []))
            returned, first_step = time.time() - began, time.time() - began - run.progress.require().seconds
            speeds.append(measure_speed(run, options.seconds).per_second)
            processes = processes_of(run)
            worker = processes[f"worker-{workers - 1}"][0].memory_full_info()
            launcher = sum(process.memory_full_info().uss for process in processes["launcher"])
            print(
                f"{workers} workers: {speeds[-1]:,.0f} steps/s ({speeds[-1] / speeds[0]:.0%}); first step after "
                f"{first_step:.1f} s, `up` returns after {returned:.1f} s; a worker has {worker.uss / MIB:.0f} MiB of "
                f"its own, {worker.rss / MIB:.0f} MiB resident; the launcher has {launcher / MIB:.0f} MiB",
                flush=True,
            )
            rlaunch("down")
        run = up(options.profile, "--workers", 1)
        profile, capacity = stored_profile(run), server_capacity(run, 5)
        per_worker = speeds[0] / options.workers[0] / (profile.training_env.batch * profile.agent.rollout)
        print(f"The server takes {capacity:.0f} gradients a second, enough for {capacity / per_worker:.0f} workers.")


if __name__ == "__main__":
    main()
