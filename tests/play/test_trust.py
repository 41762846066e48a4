"""A checkpoint from elsewhere calls only what plays a game, unless the user trusts it."""

import shutil
import sys

import pytest
from checkpoints import rewrite, run_from_elsewhere

from rlaunch.common.errors import UserError
from rlaunch.play.evaluate import score
from rlaunch.play.policy import PlayOptions, Trained
from rlaunch.runs.rundir import RunDir

OWN_CODE = """
from os import mkdir
import gymnasium
from rlaunch.api import A3C
def cart(notes=""): return gymnasium.make("CartPole-v1")
def same(env): return env
class Mine(A3C): pass
"""
LEAVES_A_TRACE = "import os; os.mkdir('called')"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run_from_elsewhere(tmp_path_factory.mktemp("theirs") / "run", "cartpole-a3c")


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    run = RunDir(shutil.copytree(original.path, tmp_path / "copied"))
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    (run.path / "stowaway.py").write_text(LEAVES_A_TRACE)
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/a_tool.py").write_text(LEAVES_A_TRACE)
    for folder in (tmp_path, run.path, tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)
    yield run
    sys.modules.pop("own_code", None)


def play(run, **options):
    return score(Trained(run, PlayOptions(max_steps=3, **options)), 1, 0)["returns"]


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"id": "os:mkdir", "options": {"path": "called"}}},
        {"env": {"id": "own_code:mkdir", "options": {"path": "called"}}},
        {"env": {"id": "gymnasium:make", "options": {"id": "a_tool:X-v0"}}},
        {"env": {"id": "stowaway:CartPole-v1"}},
        {"env": {"id": "copied.stowaway:CartPole-v1"}},
        {"env": {"id": "a_tool:CartPole-v1"}},
        {"env": {"id": "\x1b[2J"}},
        {"env": {"id": "Hopper-v5", "options": {"xml_file": "./copied/model.xml"}}},
        {"env": {"family": "a_tool:FAMILY"}},
        {"env": {"wrappers": ["builtins.print"]}},
        {"env": {"wrappers": [{"gymnasium.wrappers:RecordVideo": {"video_folder": "called"}}]}},
        {"agent": {"name": "stowaway:Agent"}},
        {"agent": {"name": "rlaunch.algos.make:make_agent"}},
    ],
    ids=str,
)
def test_what_is_no_agent_or_environment_is_neither_imported_nor_called(run, tmp_path, sections):
    rewrite(run.checkpoint(1), **sections)
    with pytest.raises(UserError, match=r"not made here.*--trust") as refusal:
        play(run)
    assert not (tmp_path / "called").exists() and str(refusal.value).isprintable()


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"id": "own_code:cart", "options": {"notes": "a/b.txt"}, "wrappers": ["own_code:same"]}},
        {"env": {"id": "gymnasium.envs.classic_control:CartPoleEnv", "options": {"render_mode": "rgb_array"}}},
        {
            "env": {
                "id": "minigrid:CartPole-v1",
                "wrappers": [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 9}}],
            }
        },
        {"agent": {"name": "own_code:Mine"}},
    ],
    ids=str,
)
def test_classes_registered_ids_and_the_users_own_code_need_no_trust(run, sections):
    rewrite(run.checkpoint(1), **sections)
    assert play(run) == [3]


def test_trust_or_naming_the_environment_lets_a_function_be_called(run):
    rewrite(run.checkpoint(1), env={"id": "gymnasium:make", "options": {"id": "CartPole-v1"}})
    assert play(run, trust=True) == play(run, env_id="CartPole-v0") == [3]


def test_a_foreign_checkpoint_gains_no_trust_from_the_run_that_plays_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("rlaunch.play.policy.is_trusted", lambda candidate: candidate.path == run.path)
    rewrite(run.checkpoint(1), env={"id": "gymnasium:make", "options": {"id": "CartPole-v1"}})
    assert play(run) == [3]
    for place in (tmp_path / "download.pt", run.inherited_checkpoint):
        with pytest.raises(UserError, match="not made here"):
            play(run, checkpoint=str(shutil.copy(run.checkpoint(1), place)))
