"""Round trips between actors and a learner that only answers, against the cost of the Pong steps that they carry."""

import argparse
import multiprocessing
import time
from multiprocessing.queues import Queue
from statistics import fmean, quantiles

import numpy as np

from rlaunch.config import load
from rlaunch.envs.make import make_env
from rlaunch.machine.ports import Ports
from rlaunch.train.transport import Actions, ClientEnd, Observed, ServerEnd


def act(address: str, observations: np.ndarray, results: Queue) -> None:
    """Until the learner answers with no actions. Reports its latencies and CPU time."""
    end, batch, latencies, began = ClientEnd(address, "token", Actions), len(observations), [], 0.0
    while True:
        request = Observed(0, 0, len(latencies), [0.0] * batch, [False] * batch, [False] * batch, [])
        asked = time.perf_counter()
        answer, _ = end.exchange((request, observations.data), (request, observations.data), None)
        latencies.append(time.perf_counter() - asked)
        began = began or time.process_time()
        if not answer.actions:
            results.put((latencies[1:], time.process_time() - began))
            return


def measure(actors: int, observations: np.ndarray, seconds: float) -> tuple[float, list[float], float]:
    """Round trips a second, their latencies, and the CPU time of one at both ends."""
    context = multiprocessing.get_context("fork")
    with Ports({}) as ports:
        address, results = f"127.0.0.1:{ports.choose(['ps'])['ps']}", context.Queue()
        processes = [context.Process(target=act, args=(address, observations, results)) for _ in range(actors)]
        for process in processes:
            process.start()
        end, waiting = ServerEnd(address, "token", Observed, observations.nbytes), {}
        while len(waiting) < actors:
            waiting |= {sender: request for sender, request, _ in end.receive(1)}
    actions, began, cpu_began = [0] * len(observations), time.monotonic(), time.process_time()
    for sender, request in waiting.items():
        end.send(sender, Actions(request.serial, actions, 0))
    while waiting:
        for sender, request, _ in end.receive(1):
            goes_on = time.monotonic() < began + seconds
            end.send(sender, Actions(request.serial, actions * goes_on, 0))
            if not goes_on:
                waiting.pop(sender, None)
    cpu, reports = time.process_time() - cpu_began, [results.get() for _ in processes]
    for process in processes:
        process.join()
    end.close()
    latencies = [latency for own, _ in reports for latency in own]
    return len(latencies) / seconds, latencies, (cpu + sum(spent for _, spent in reports)) / len(latencies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    settings = load.load_profile(load.locate("pong-vtrace")).training_env
    env, began = make_env(settings, range(settings.batch)), time.process_time()
    for step in range(200):
        env.step([step % 6] * settings.batch)
    step_seconds = (time.process_time() - began) / 200
    print(f"A request is {env.observations.nbytes:,} bytes: {step_seconds * 1e3:.2f} ms of Pong.")
    print("actors  round trips/s  mean ms  99th ms  CPU of a trip against its steps")
    for actors in (1, 2, 4, 8, 16, 32):
        rate, latencies, cpu = measure(actors, env.observations, options.seconds)
        mean, worst = fmean(latencies) * 1e3, quantiles(latencies, n=100)[-1] * 1e3
        print(f"{actors:6} {rate:14,.0f} {mean:8.2f} {worst:8.2f} {cpu / step_seconds:8.1%}", flush=True)


if __name__ == "__main__":
    main()
