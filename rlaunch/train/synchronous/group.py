"""The synchronous workers as a torch.distributed group that forms again after any of them is lost.

Each worker has a seat, a file with a random word that it renews when it starts or loses the group. The words
together name the group, so all agree on the next one without a leader. They meet in the run's private folder,
which needs no port and no file lock.
"""

import hashlib
import hmac
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlaunch.common.errors import RunError
from rlaunch.machine.network import interface_towards
from rlaunch.runs.files import replacing
from rlaunch.runs.rundir import RunDir

CONNECT_SECONDS = 20
# A peer on a lost node closes no connection. Its successor's seat is then the only sign.
ABANDON_SECONDS = 30
_AS_LONG_AS_IT_TAKES = timedelta(days=30)


class GroupLost(Exception):
    pass


class _Meeting(dist.Store):  # type: ignore[name-defined,misc]
    def __init__(self, folder: Path, pause: Callable[[], None]) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._pause = folder, pause

    def _path(self, key: str) -> Path:
        return self._folder / key.encode().hex()

    def set(self, key: str, value: Any) -> None:
        with replacing(self._path(key)) as file:
            file.write(value)

    def check(self, keys: list[str]) -> bool:
        # Listing the folder gets past NFS's memory of files that were missing.
        return {self._path(key).name for key in keys} <= {*os.listdir(self._folder)}

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            self._pause()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._path(key).read_bytes()


class Group:
    """`tick` is called while waiting. Every method that talks to the others may raise `GroupLost`."""

    def __init__(self, run: RunDir, rank: int, host: str, tick: Callable[[], object]) -> None:
        self._run, self.rank, self._tick, self._token = run, rank, tick, run.token.require().encode()
        # Left alone, Gloo listens wherever the host's name leads.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_towards(host))
        os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
        self.size, self._name = 0, ""
        self._meeting: _Meeting | None = None
        self._gloo: Any = None
        self._nccl: Any = None

    def _wanted(self) -> tuple[int, str]:
        size = sum(member.name.startswith("worker-") for member in self._run.manifest().members)
        words = " ".join(self._run.seat(rank).read() or "" for rank in range(size))
        return size, hashlib.sha256(words.encode()).hexdigest()[:16]

    def is_outdated(self) -> bool:
        return self._wanted() != (self.size, self._name)

    def _pause(self) -> None:
        self._tick()
        time.sleep(0.05)
        if self.is_outdated():
            raise GroupLost

    def join(self, gpu: str | None = None) -> None:
        """`gpu` identifies this worker's GPU. NCCL carries the gradients if every worker has one to itself."""
        while True:
            with suppress(GroupLost):
                return self._form(gpu)

    def _form(self, gpu: str | None) -> None:
        self._gloo = self._nccl = None  # closes the old connections, which tells the others
        if not self._name or not self.is_outdated():
            self._run.seat(self.rank).write(secrets.token_hex(8))
        self.size, self._name = self._wanted()
        while self.rank >= self.size:  # scaled away, and about to be stopped
            self._pause()
        if self.size == 1:
            return
        try:
            self._connect(gpu)
        except (RuntimeError, FileNotFoundError) as error:
            raise GroupLost from error

    def _connect(self, gpu: str | None) -> None:
        self._meeting = meeting = _Meeting(self._run.meetings / self._name, self._pause)
        meeting.set(f"here-{self.rank}", b"")
        meeting.wait([f"here-{rank}" for rank in range(self.size)])
        self._gloo = dist.ProcessGroupGloo(meeting, self.rank, self.size, timedelta(seconds=CONNECT_SECONDS))
        proofs = [hmac.digest(self._token, f"{self._name} {rank}".encode(), "sha256") for rank in range(self.size)]
        if not hmac.compare_digest(b"".join(self.gather(proofs[self.rank])), b"".join(proofs)):
            raise GroupLost
        if len(set(self.gather((gpu or "").encode())) - {b""}) == self.size and dist.is_nccl_available():
            self._nccl = dist.ProcessGroupNCCL(meeting, self.rank, self.size, dist.ProcessGroupNCCL.Options())
        for old in self._run.meetings.iterdir() if self.rank == 0 else ():
            if old.name not in (self._name, self._wanted()[1]):
                shutil.rmtree(old, ignore_errors=True)

    def _await(self, work: Any) -> None:
        began = next_look = time.monotonic()
        outdated_at = float("inf")
        while not work.is_completed():
            now = time.monotonic()
            time.sleep(min((now - began) / 20 + 5e-5, 0.02))
            if now > next_look + 0.2:
                next_look, outdated_at = now, min(outdated_at, now) if self.is_outdated() else float("inf")
                self._tick()
            if now > outdated_at + ABANDON_SECONDS:
                print("The group has gone on without this worker, which starts again to rejoin it.", flush=True)
                os._exit(RunError.exit_status)  # an exception would wait for the pending operation
        work.wait()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all workers, in place."""
        if self.size == 1:
            return tensor
        backend = self._nccl if tensor.is_cuda and self._nccl else self._gloo
        carried = tensor if backend is self._nccl else tensor.cpu()
        options = dist.AllreduceOptions()
        options.timeout = _AS_LONG_AS_IT_TAKES
        try:
            self._await(backend.allreduce([carried], options))
        except RuntimeError as error:
            raise GroupLost from error
        return tensor.copy_(carried)

    def copy_first(self, tensors: list[Tensor]) -> None:
        """Everyone's tensors become those of rank 0."""
        for tensor in tensors:
            carrier = tensor.new_zeros(tensor.shape)  # so that a loss halfway harms no original
            tensor.copy_(self.total(carrier.copy_(tensor) if self.rank == 0 else carrier))

    def gather(self, own: bytes) -> list[bytes]:
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(own)
        sizes = self.total(lengths).tolist()
        joined = torch.zeros(sum(sizes) + 1, dtype=torch.uint8)
        parts = joined[1:].split(sizes)
        parts[self.rank].numpy().data[:] = own
        self.total(joined)
        return [part.numpy().tobytes() for part in parts]
