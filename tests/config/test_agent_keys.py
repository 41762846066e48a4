"""A setting that would change nothing is refused, and a profile carries nothing over to another task in silence."""

import pytest
import torch
import yaml
from harness import REPOSITORY, TESTS
from in_process import profile_with

from rlaunch.algos.agent import SynchronousAgent
from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import BUILT_IN_AGENTS
from rlaunch.common.errors import UserError
from rlaunch.config import agent_keys
from rlaunch.config.load import SHIPPED, amend, load_profile, locate, parse_assignment
from rlaunch.envs.base import Spaces


def load(profile, *assignments, tell=str):
    return load_profile(locate(str(profile)), [parse_assignment(text) for text in assignments], tell)


@pytest.fixture
def written(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("profile", "setting", "reason"),
    [
        ("cartpole-a3c", "agent.ppo.clip=0.1", "'a3c' does not read it .it is for ppo"),
        ("cartpole-a3c", "Agent.PPO={Clip: 0.1}", "agent.ppo.clip"),
        ("cartpole-a3c", "replay.warm_up=9000", "it is for r2d2, sac, dqn"),
        ("cartpole-a3c", "replay.capacity=9000", "agent.replays is 0"),
        ("cartpole-a3c", "learner.precision=bfloat16", "it is for ppo, r2d2, sac, dqn, vtrace"),
        ("cartpole-ppo", "agent.reduction=sum", "'ppo' does not read it"),
        ("cartpole-ppo", "server.max_gradient_age=3", "'ppo' does not read it"),
        ("cartpole-r2d2", "agent.entropy_weight=0.1", "'r2d2' does not read it"),
        ("cartpole-ppo", "agent.options={x: 1}", "an agent of your own"),
        ("cartpole-ppo", "agent.curiosity.bonus_weight=1", "variant is none"),
        ("cartpole-ppo", "env.atari.noop_starts=30", "CartPole-v1 does not read it"),
        ("cartpole-ppo", "agent.impala=[8]", "gives no image"),
        ("pong-a3c", "agent.initial_std=1", "no continuous actions"),
        ("pong-a3c", "holdout.episodes=5", "no levels"),
        ("procgen-ppo", "env.size=[32, 32]", "64x64"),
    ],
)
def test_an_ignored_key_is_refused_in_a_flag_a_file_and_a_resume(written, profile, setting, reason):
    with pytest.raises(UserError, match=f"--set: .*{reason}"):
        load(profile, setting)
    with pytest.raises(UserError, match=reason):
        amend(load(profile), [parse_assignment(setting)])
    key, _, value = setting.partition("=")
    text = "".join(f"{'  ' * depth}{name}:\n" for depth, name in enumerate(key.split("."))).rstrip()
    with pytest.raises(UserError, match=rf"mine.yaml:{key.count('.') + 2}: .*{reason}"):
        load(written(f"extend: {profile}\n{text} {value}"))


def test_inherited_keys_load_and_so_do_a_files_own_when_a_flag_chooses_the_agent_or_task(written):
    base = written(
        "env: {id: ALE/Pong-v5, atari: {noop_starts: 30}}\nagent: {name: ppo, ppo: {clip: 0.1}}", "base.yaml"
    )
    assert load(written("extend: base.yaml\nenv: {id: CartPole-v1}\nagent: {name: r2d2}")).agent.name == "r2d2"
    assert load(base, "agent.name=a3c", "env.id=CartPole-v1").agent.name == "a3c"
    assert load(written("agent: {ppo: {clip: 0.1}}"), "agent.name=ppo", "env.id=CartPole-v1").agent.ppo.clip == 0.1
    assert load("minigrid-feudal", "env.id=ALE/Pong-v5", "env.wrappers=[]", "env.options=null").env.wrappers == ()


def test_a_users_class_may_read_any_key_of_agent_but_a_sweep_must_vary_what_its_loop_reads():
    def jobs(setting, *values):
        own = [load("cartpole-a3c", "agent.name=mine:Mine", f"{setting}={value}") for value in values]
        return [agent_keys.with_value(job, "agent.trains_as", "standalone") for job in own]

    agent_keys.refuse_identical(jobs("agent.ppo.clip", 0.1, 0.3))
    with pytest.raises(UserError, match=r"replay\.capacity: the sweep would compare identical runs"):
        agent_keys.refuse_identical(jobs("replay.capacity", 9000, 90000))


@pytest.mark.parametrize("name", ["a3c", "feudal", "ppo", "r2d2", "vtrace", "dqn"])
def test_an_agent_reads_no_key_that_its_record_leaves_out(name):
    """Every key of `agent` that is said to be unread is replaced by a value that cannot be used."""
    profile = profile_with("cartpole-ppo", f"agent.name={name}", "agent.r2d2.burn_in=1")
    unread = [key for key in agent_keys.keys_of() if key.startswith("agent.") and name not in agent_keys.readers(key)]
    for key in unread:
        profile = agent_keys.with_value(profile, key, object())
    agent, never = make_agent(Spaces((4,), 2), profile.agent), torch.zeros(5, 2).bool()
    seen, state = torch.randn(5, 2, 4), agent.initial_state(2)
    outputs = torch.stack([agent.act(step, never[0], state)[0] for step in seen[1:]]).detach()
    rollout = Rollout(seen, never, never[1:].long(), torch.randn(4, 2), never[1:], state, outputs)
    if isinstance(agent, SynchronousAgent):
        loss, _ = agent.sample_loss(agent.prepare(rollout, lambda sums: sums)[0], *torch.ones(4, 2).nonzero().T)
    else:
        loss, _ = whole_loss(agent, rollout)
    assert len(unread) > 20 and loss.isfinite()


def readers_table():
    rows = {}
    for key in agent_keys.keys_of():
        if len(readers := [name for name in agent_keys.readers(key) if name != "random"]) < len(BUILT_IN_AGENTS) - 1:
            shown = f"{key.rpartition('.')[0]}.*" if key.count(".") == 2 else key
            rows.setdefault(", ".join(readers), {})[f"`{shown}`"] = None
    return "".join(f"| {', '.join(keys)} | {readers} |\n" for readers, keys in rows.items())


def test_the_manual_says_which_agent_reads_which_key():
    assert readers_table() in (REPOSITORY / "docs/agents.md").read_text(), f"Put this there:\n{readers_table()}"


@pytest.mark.parametrize("path", sorted((TESTS / "algos/printed-by-0.1").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_profile_that_an_earlier_release_printed_loads_with_its_rules(path):
    agent, today = load(path).agent, load(path.stem).agent
    assert agent.clip_rewards is True and agent.normalises_rewards == today.normalises_rewards
    assert agent.memory is None if agent.name == "ppo" else agent.memory == today.memory_size
    assert agent.algorithm == today.algorithm and agent.feudal == today.feudal
    assert load(path, "env.id=Acrobot-v1").env.id == "Acrobot-v1"


def test_a_retired_key_is_translated_or_refused_with_what_to_do():
    assert not load("cartpole-ppo", "agent.ppo.scale_rewards=false").agent.normalises_rewards
    assert load("cartpole-ppo", "agent={ppo: {scale_rewards: no}, normalise_rewards: yes}").agent.normalises_rewards
    for setting in ("optimizer.refresh_every=7", "agent.feudal.standardise_intrinsic=true"):
        with pytest.raises(UserError, match=f"{setting.partition('=')[0]} is gone.*Remove it"):
            load("walk-feudal", setting)


@pytest.mark.parametrize(
    ("profile", "settings", "clips"),
    [
        ("atari", [], True), ("pong-a3c", ["env.id=ALE/Breakout-v5"], True), ("cartpole-a3c", ["env.id=Pong-v4"], True),
        ("pong-r2d2-paper", [], False), ("pong-a3c", ["env.id=mine:Coins"], False), ("cartpole-ppo", [], False),
        ("cartpole-ppo", ["agent.clip_rewards=true"], True),
    ],
)  # fmt: skip
def test_only_ataris_rewards_are_clipped_unless_the_profile_says(profile, settings, clips):
    assert agent_keys.with_task_defaults(load(profile, *settings)).agent.clip_rewards is clips


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_profile_extends_no_other_tasks(path):
    parent = yaml.safe_load(path.read_text()).get("extend", path.stem)
    assert load(parent).env == load(path).env


def notice(profile, *assignments):
    lines = []
    load(profile, *assignments, tell=lines.append)
    return "\n".join(lines)


def test_leaving_a_task_names_what_was_made_for_it_and_each_fix_works():
    cart = notice("cartpole-ppo", "env.id=Acrobot-v1")
    assert "CartPole-v1" in cart and "target_return=450" in cart
    assert "agent.clip_rewards=true" in notice("mario-icm", "env.id=Acrobot-v1")
    assert notice("pong-a3c", "env.id=ALE/Breakout-v5") == ""
    fixes = [line.rpartition("--set ")[2] for line in notice("cartpole-a3c", "env.id=Acrobot-v1").splitlines()[1:]]
    assert len(fixes) == 2 and notice("cartpole-a3c", "env.id=Acrobot-v1", *fixes) == ""


@pytest.mark.parametrize(("profile", "env_id"), [("pong-a3c", "ALE/Pong-v5"), ("cartpole-ppo", "CartPole-v1")])
def test_the_same_task_needs_no_notice(profile, env_id):
    assert notice(profile, f"env.id={env_id}") == ""
