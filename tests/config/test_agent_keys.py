import pytest

from rlaunch.config.load import load_profile, locate, parse_assignment


def notice(profile, *assignments):
    lines = []
    load_profile(locate(profile), [parse_assignment(text) for text in assignments], lines.append)
    return "\n".join(lines)


def test_leaving_a_task_names_what_was_made_for_it_and_each_fix_works():
    cart = notice("cartpole-ppo", "env.id=Acrobot-v1")
    assert "CartPole-v1" in cart and "target_return=450" in cart
    assert "agent.clip_rewards=true" in notice("mario-icm", "env.id=Acrobot-v1")
    assert notice("pong-a3c", "env.id=ALE/Breakout-v5") == ""  # its crop applies only to Pong
    fixes = [line.rpartition("--set ")[2] for line in notice("cartpole-a3c", "env.id=Acrobot-v1").splitlines()[1:]]
    assert len(fixes) == 2 and notice("cartpole-a3c", "env.id=Acrobot-v1", *fixes) == ""


@pytest.mark.parametrize(("profile", "env_id"), [("pong-a3c", "ALE/Pong-v5"), ("cartpole-ppo", "CartPole-v1")])
def test_the_same_task_needs_no_notice(profile, env_id):
    assert notice(profile, f"env.id={env_id}") == ""
