"""Limits of control groups, on trees laid out as the kernel lays them out."""

import pytest

from rlaunch.machine.cores import core_quotas, memory_limits

GIB = 2**30
VERSION_1 = "9:memory:/slurm/job_7\n4:cpu,cpuacct:/slurm/job_7\n3:cpuset:/other\n1:name=systemd:/x\n0::/x"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/b/memory.max": GIB}, [3], [GIB]),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, [], []),
        (
            VERSION_1,
            {
                "cpu/slurm/job_7/cpu.cfs_quota_us": 400_000,
                "cpu/slurm/job_7/cpu.cfs_period_us": 100_000,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100_000,
                "memory/slurm/memory.limit_in_bytes": 2 * GIB,
            },
            [4],
            [2 * GIB],
        ),
        # A container is told its path on the host, and is given only its own group, at the top.
        (VERSION_1, {"cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}, [1], []),
    ],
)
def test_limits_are_found_in_both_versions(tmp_path, groups, files, cores, memory):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (list(core_quotas(tmp_path)), list(memory_limits(tmp_path))) == (cores, memory)


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert [*core_quotas(tmp_path), *memory_limits(tmp_path)] == []
