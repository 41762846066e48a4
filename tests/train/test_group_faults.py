"""A synchronous group that cannot work. Gloo is real here; NCCL needs GPUs, so a stand-in fails in its ways."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from in_process import new_run

from rlaunch.common.errors import RunError
from rlaunch.train import group as module
from rlaunch.train.group import MAX_ERRORS_IN_A_ROW, Group, GroupLost


@pytest.fixture(autouse=True)
def private_environ(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", *module.NCCL_ERROR_HANDLING):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


def member(run, rank, tick=lambda: None):
    return Group(run, rank, "127.0.0.1", tick)


def together(groups, action):
    with ThreadPoolExecutor(len(groups)) as threads:
        return list(threads.map(action, groups))


def test_an_error_that_repeats_is_shown_and_ends_the_worker(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    run, failures = new_run(tmp_path, workers=2), []

    def stop_once_one_failed():
        if failures:
            raise TimeoutError

    def join(group):
        try:
            group.join()
        except (RunError, TimeoutError) as error:
            failures.append(error)

    together([member(run, rank, stop_once_one_failed) for rank in range(2)], join)
    assert isinstance(failures[0], RunError) and "times in a row" in str(failures[0])
    assert "nosuch0" in str(failures[0]).splitlines()[0] and "GLOO_SOCKET_IFNAME" in str(failures[0])
    assert 1 <= capsys.readouterr().out.count("The group was lost") <= 2, "once for each worker"


def test_peers_that_are_lost_again_and_again_are_no_fault_of_the_group(tmp_path):
    run = new_run(tmp_path, workers=2)
    survivor = member(run, 0)
    for _ in range(MAX_ERRORS_IN_A_ROW + 1):
        peer = member(run, 1)
        together([survivor, peer], Group.join)
        peer._leave()
        with pytest.raises(GroupLost):
            survivor.total(torch.ones(1))


class FakeNccl:
    made = []
    error = None
    completes = True

    class Options:
        _timeout = None

    def __init__(self, store, rank, size, options):
        self.timeout, self.environ, self.was_aborted = options._timeout, dict(os.environ), False
        self.rank = rank
        self.made.append(self)

    def allreduce(self, tensors, options):
        if self.error and self.rank == 1:
            raise RuntimeError(self.error)
        return SimpleNamespace(is_completed=lambda: self.completes, wait=lambda: None)

    def abort(self):
        self.was_aborted = True


@pytest.fixture
def with_nccl(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", FakeNccl, raising=False)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(module, "nccl_probe", lambda: torch.ones(1))
    monkeypatch.setattr(FakeNccl, "made", [])
    run = new_run(tmp_path, workers=2)
    return run, [member(run, rank) for rank in range(2)]


def test_if_nccl_refuses_one_worker_gloo_carries_everyones_gradients(with_nccl, monkeypatch, capsys):
    monkeypatch.setattr(FakeNccl, "error", "Duplicate GPU detected")
    _, groups = with_nccl
    together(groups, lambda group: group.join(f"slice-{group.rank}"))
    assert [made.was_aborted for made in FakeNccl.made] == [True, True] and not any(g._nccl for g in groups)
    assert together(groups, lambda group: group.total(torch.ones(1)).item()) == [2, 2]
    assert capsys.readouterr().out.count("Duplicate GPU detected") == 2


def test_nccl_neither_times_out_nor_ends_the_process_and_a_hung_operation_is_left(with_nccl, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as many clusters have it
    run, groups = with_nccl
    together(groups, lambda group: group.join(f"card-{group.rank}"))
    survivor, carrier = groups[0], groups[0]._nccl
    assert carrier.timeout.days >= 1 and carrier.environ["TORCH_NCCL_BLOCKING_WAIT"] == "1"
    assert carrier.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"

    carrier.completes = False
    monkeypatch.setattr(module, "ABANDON_SECONDS", 0.1)
    run.membership(1).write("a-successor")
    with pytest.raises(GroupLost):
        survivor._allreduce(carrier, torch.ones(1))
    together([survivor, member(run, 1)], Group.join)
    assert carrier.was_aborted
