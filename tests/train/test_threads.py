"""A training process gets several threads only where its network gains from them."""

import pytest
from in_process import new_run, profile_with

from rlaunch.launch.agent_programs import AgentPrograms
from rlaunch.launch.programs import Site


@pytest.mark.parametrize(
    ("name", "threads"),
    [("cartpole-ppo", 1), ("cartpole-r2d2", 1), ("pong-a3c", 1), ("procgen-ppo", 8), ("pong-r2d2", 8)],
)
def test_only_a_large_network_gets_threads_and_they_sleep_while_they_wait(tmp_path, name, threads):
    site = Site(new_run(tmp_path), "python", 1, 64, 1, {}, {}, None, None)
    leader, *others = AgentPrograms(profile_with(name, "workers=1")).programs(site)
    assert leader.threads == threads and all(program.threads == 1 for program in others)
    assert leader.environ == ({"OMP_WAIT_POLICY": "PASSIVE"} if threads > 1 else {})
