"""Runs of users' scripts, made in the test's own process. Their events are written by TensorBoard's code."""

import itertools

from msgspec.structs import replace
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlaunch.config import load
from rlaunch.config.command import command_profile
from rlaunch.config.stored import store_profile
from rlaunch.curves.follower import ScriptFollower
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Launch, Manifest, Member
from rlaunch.runs.rundir import RunDir

EPISODES = "charts/episodic_return"


class ScriptRun:
    """Its clock begins at 1000 and gains a second with each event."""

    def __init__(self, path, command="python train.py", *settings, packages=None, **manifest):
        self.dir, self.clock = RunDir(path), itertools.count(1000)
        path.mkdir(parents=True)
        self.dir.prepare_launch()
        self.set(*settings, command=command)
        launch = Launch([], next(self.clock), "", str(path), "", packages or {}, None, Identity(1, "long ago"))
        fields = {"id": "", "name": path.name, "profile": "train", "mode": "nohup", "cwd": str(path.parent)}
        fields |= {"seed": 0, "ports": {}, "built_in": False, "launches": [launch], "members": [Member("main")]}
        self.dir.manifest_file.write(Manifest(**fields | manifest))

    def set(self, *settings, command="python train.py"):
        store_profile(self.dir, command_profile(command.split(), [load.parse_assignment(one) for one in settings]))

    def log(self, points, tag=EPISODES, folder="events", file="1"):
        path = self.dir.output / folder / f"events.out.tfevents.{file}"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as stream:
            writer = RecordWriter(stream)
            for step, value in points:
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                writer.write(Event(wall_time=next(self.clock), step=step, summary=summary).SerializeToString())
        return self

    def write(self, name, text, mode="w"):
        path = self.dir.output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(f"{mode}b") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
        return self

    def follow(self):
        """What the keeper does every second."""
        list(ScriptFollower(self.dir).one_pass(last=False))
        return self.dir

    def finish(self, state="finished"):
        """What the keeper does at the end."""
        self.dir.end(state, f"main {state}")
        ScriptFollower(self.dir).finish()
        self.dir.forget_secrets()
        return self.dir

    def resume(self, time=None):
        manifest = self.dir.manifest()
        launch = replace(manifest.launches[-1], time=time or next(self.clock))
        self.dir.manifest_file.write(replace(manifest, launches=[*manifest.launches, launch]))
        return self


def line(first, last, gain=1):
    """Points at every hundredth step, whose values are `gain` times their number."""
    return [(100 * number, gain * number) for number in range(first, last + 1)]
