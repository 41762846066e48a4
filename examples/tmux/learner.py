"""REINFORCE with a linear policy: actors send gradients, and get the weights. It knows nothing of rlaunch."""

import argparse
import json
import math
import socketserver
import statistics
import threading
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--steps", type=int, default=10_000_000)
parser.add_argument("--logdir", type=Path, default=Path("runs"))
args = parser.parse_args()

BATCH = 50
weights, episodes, step = [0.0] * 4, [], 0
lock, is_done = threading.Lock(), threading.Event()
args.logdir.mkdir(parents=True, exist_ok=True)
log = (args.logdir / "progress.csv").open("w", buffering=1)
log.write("step,mean_return,entropy,gradient_norm\n")


def learn() -> None:
    global step
    mean = statistics.fmean(episode["return"] for episode in episodes)
    entropy = statistics.fmean(episode["entropy"] for episode in episodes)
    gradient = [statistics.fmean((it["return"] - mean) * it["score"][i] for it in episodes) for i in range(4)]
    norm = math.hypot(*gradient)
    weights[:] = [weight + args.lr * part / (norm + 1e-8) for weight, part in zip(weights, gradient, strict=True)]
    step += sum(episode["return"] for episode in episodes)
    episodes.clear()
    log.write(f"{step},{mean},{entropy},{norm}\n")
    print(f"step {step:,}  return {mean:.1f}", flush=True)
    if step >= args.steps:
        (args.logdir / "weights.json").write_text(json.dumps(weights))
        is_done.set()


class Actor(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        while not is_done.is_set():
            self.wfile.write(json.dumps(weights).encode() + b"\n")
            if not (line := self.rfile.readline()):
                return
            with lock:
                episodes.append(json.loads(line))
                if len(episodes) == BATCH:
                    learn()


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


threading.Thread(target=Server(("127.0.0.1", args.port), Actor).serve_forever, daemon=True).start()
is_done.wait()
