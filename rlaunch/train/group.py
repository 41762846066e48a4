"""The synchronous workers as a torch.distributed group that forms again after any of them is lost.

Each worker has a membership file, with one random word for the life of its process and another that it renews whenever
it loses the group. These files together name the group, so all agree on the next one without a leader. The workers
meet in the run's private folder, which needs no port and no file lock.
"""

import hashlib
import hmac
import os
import secrets
import shutil
import time
from collections.abc import Callable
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

# By default NCCL's watchdog thread ends the whole process at an error, before the leader can save. With a blocking wait
# torch starts no watchdog, and `Work.wait` aborts the communicator and raises. Versions that start one all the same
# are told to leave the process alone.
NCCL_ERROR_HANDLING = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
CONNECT_SECONDS = 20
# A peer on a lost node closes no connection. Its successor's membership is then the only sign.
ABANDON_SECONDS = 30
# torch raises the same exception for a lost peer as for a fault that will never go away. A lost peer comes back as
# a new process, so it is the same processes failing again and again that shows a fault.
MAX_ERRORS_IN_A_ROW = 4
HEALTHY_SECONDS = 60
_AS_LONG_AS_IT_TAKES = timedelta(days=30)


def connect_nccl(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """NCCL takes its timeout from the group, and ignores the one that comes with each operation."""
    os.environ.update(NCCL_ERROR_HANDLING)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def nccl_probe() -> torch.Tensor:
    """NCCL connects at its first operation, so only an operation shows whether it can work."""
    return torch.ones(1, device="cuda")


class GroupLost(Exception):
    """The group must form again."""


class _FolderStore(dist.Store):  # type: ignore[name-defined,misc]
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


def _size_and_name(memberships: list[str]) -> tuple[int, str]:
    return len(memberships), hashlib.sha256(" ".join(memberships).encode()).hexdigest()[:16]


class Group:
    """Every method that talks to the others may raise `GroupLost`.

    `tick` is called while waiting, and `save` before a worker that cannot leave an operation ends its process.
    """

    def __init__(
        self, run: RunDir, rank: int, host: str, tick: Callable[[], object], save: Callable[[], object] = lambda: None
    ) -> None:
        self._run, self.rank, self._tick, self._token = run, rank, tick, run.token.require().encode()
        self._save, self._life = save, secrets.token_hex(8)
        # Left alone, Gloo listens wherever the host's name leads.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_towards(host))
        os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
        self.size, self._name = 0, ""
        self._store: _FolderStore | None = None
        self._gloo: Any = None
        self._nccl: Any = None
        self._lives: list[str] = []  # of the group that is being formed or used
        self._failing_lives: list[str] = []
        self._errors: list[str] = []
        self._formed_at = float("inf")

    def _memberships(self) -> list[str]:
        size = sum(member.name.startswith("worker-") for member in self._run.manifest().members)
        return [self._run.membership(rank).read() or "" for rank in range(size)]

    def _wanted(self) -> tuple[int, str]:
        return _size_and_name(self._memberships())

    def is_outdated(self) -> bool:
        return self._wanted() != (self.size, self._name)

    def _pause(self) -> None:
        self._tick()
        time.sleep(0.05)
        if self.is_outdated():
            raise GroupLost

    def _lost(self, error: Exception) -> GroupLost:
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        if self._lives != self._failing_lives or time.monotonic() - self._formed_at > HEALTHY_SECONDS:
            self._failing_lives, self._errors = self._lives, []
        if message not in self._errors:
            print(f"The group was lost: {message}")
        self._errors.append(message)
        return GroupLost()

    def join(self, gpu: str | None = None) -> None:
        """`gpu` identifies this worker's GPU. NCCL carries the gradients if every worker has one to itself."""
        while True:
            self._leave()
            if len(self._errors) >= MAX_ERRORS_IN_A_ROW:
                raise RunError(
                    f"The workers failed {len(self._errors)} times in a row to work as a group: {self._errors[-1]}\n"
                    f"They connect through the interface '{os.environ['GLOO_SOCKET_IFNAME']}'. "
                    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to choose another, or use --workers 1."
                )
            try:
                return self._form(gpu)
            except GroupLost:
                continue

    def _leave(self) -> None:
        """Closing the old connections tells the others."""
        if self._nccl:
            self._nccl.abort()
        self._gloo = self._nccl = None
        self._formed_at = float("inf")

    def _form(self, gpu: str | None) -> None:
        if not self._name or not self.is_outdated():
            self._run.membership(self.rank).write(f"{self._life}-{secrets.token_hex(8)}")
        memberships = self._memberships()
        (self.size, self._name), self._lives = (
            _size_and_name(memberships),
            [word.partition("-")[0] for word in memberships],
        )
        while self.rank >= self.size:  # scaled away, and about to be stopped
            self._pause()
        if self.size == 1:
            return
        try:
            self._connect(gpu)
        except (RuntimeError, FileNotFoundError) as error:
            raise self._lost(error) from error
        self._formed_at = time.monotonic()

    def _connect(self, gpu: str | None) -> None:
        self._store = store = _FolderStore(self._run.meetings / self._name, self._pause)
        store.set(f"here-{self.rank}", b"")
        store.wait([f"here-{rank}" for rank in range(self.size)])
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=CONNECT_SECONDS))
        proofs = [hmac.digest(self._token, f"{self._name} {rank}".encode(), "sha256") for rank in range(self.size)]
        if not hmac.compare_digest(b"".join(self.gather(proofs[self.rank])), b"".join(proofs)):
            raise RuntimeError("a member of the group does not know the run's token")
        if len(set(self.gather((gpu or "").encode())) - {b""}) == self.size and dist.is_nccl_available():
            self._try_nccl(store)
        for old in self._run.meetings.iterdir() if self.rank == 0 else ():
            if old.name not in (self._name, self._wanted()[1]):
                shutil.rmtree(old, ignore_errors=True)

    def _try_nccl(self, store: _FolderStore) -> None:
        """It refuses some GPUs, such as two MIG slices of one card. Gloo then carries the gradients for everyone."""
        complaint = b""
        try:
            self._nccl = connect_nccl(store, self.rank, self.size, _AS_LONG_AS_IT_TAKES)
            self._allreduce(self._nccl, nccl_probe())
        except (RuntimeError, ValueError) as error:
            complaint = repr(error).encode()
        if complaints := [text for text in self.gather(complaint) if text]:
            print(f"NCCL does not work here, so Gloo carries the gradients, more slowly: {complaints[0].decode()}")
            if self._nccl:
                self._nccl.abort()
            self._nccl = None

    def _abandon(self, backend: Any) -> None:
        """Leave an operation that a lost peer will never complete."""
        if backend is self._nccl:
            raise GroupLost  # `join` aborts it
        # Gloo cannot abort, and an exception would wait for the pending operation.
        print("The group has gone on without this worker, which starts again to rejoin it.", flush=True)
        self._save()
        os._exit(RunError.exit_status)

    def _allreduce(self, backend: Any, tensor: Tensor) -> None:
        options = dist.AllreduceOptions()
        options.timeout = _AS_LONG_AS_IT_TAKES
        work = backend.allreduce([tensor], options)
        began = next_check = time.monotonic()
        outdated_at = float("inf")
        while not work.is_completed():
            now = time.monotonic()
            time.sleep(min((now - began) / 20 + 5e-5, 0.02))
            if now > next_check + 0.2:
                next_check, outdated_at = now, min(outdated_at, now) if self.is_outdated() else float("inf")
                self._tick()
            if now > outdated_at + ABANDON_SECONDS:
                self._abandon(backend)
        work.wait()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all workers, in place."""
        if self.size == 1:
            return tensor
        backend = self._nccl if tensor.is_cuda and self._nccl else self._gloo
        carried = tensor if backend is self._nccl else tensor.cpu()
        try:
            self._allreduce(backend, carried)
        except RuntimeError as error:
            raise self._lost(error) from error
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
