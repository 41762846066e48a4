"""Reading profiles as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import profile_with

from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.shown import SHOWN
from rlaunch.config.writing import editable_yaml
from rlaunch.machine.cores import parse_cores
from rlaunch.machine.gpus import select_gpus

CLEAN = """\
workers: 8
steps: 2000000
htop: false
env:
  id: CartPole-v1
agent:
  name: feudal
  activation: elu
optimizer:
  learning_rate: 0.0001
"""
OWN = """\
environ: {FLAG: "no", VERSION: "1.10"}
processes:
  actor:
    command: [python, main.py, "{index}", "010"]
    count: "{workers}"
    after: [learner]
    restart: on-failure
  learner:
    command: python main.py
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read_text(content, *assignments):
        (tmp_path / "p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load.load_profile(load.locate("p.yaml"), [load.parse_assignment(a) for a in assignments])

    return read_text


@pytest.mark.parametrize("clean", [CLEAN, OWN])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: f"---\n{text}---\n",
    ],
)
def test_how_a_file_was_saved_changes_nothing(read, clean, save):
    assert read(save(clean)) == read(clean)


@pytest.mark.parametrize(
    ("clean", "old", "new"),
    [
        *((CLEAN, "0.0001", typed) for typed in ("1e-4", "1E-4", "'1e-4'", ".0001")),
        *((CLEAN, "2000000", typed) for typed in ("2e6", "2_000_000", "2M", '"2000000"', "2000000.0")),
        *((CLEAN, "false", typed) for typed in ("no", "Off", "FALSE")),
        *((CLEAN, "learning_rate", typed) for typed in ("Learning_Rate", "learning-rate")),
        (CLEAN, "workers: 8", "WORKERS: 08\nWORKERS: 08"),
        (CLEAN, "feudal", "FeUdal"),
        (CLEAN, "elu", "ELU"),
        (CLEAN, "  name: feudal", "  <<: {name: feudal, activation: relu}"),
        (OWN, '"', ""),
        (OWN, "[learner]", "learner"),
        (OWN, "on-failure", "On_Failure"),
    ],
)
def test_how_a_value_was_typed_changes_nothing(read, clean, old, new):
    assert read(clean.replace(old, new)) == read(clean)


@pytest.mark.parametrize(
    ("clean", "old", "new", "message"),
    [
        (CLEAN, "learning_rate", "lerning_rate", r"p.yaml:10: optimizer.lerning_rate: .* 'learning_rate'\?"),
        (CLEAN, "feudal", "fuedal", r"p.yaml:7: agent.name: .* 'feudal'\?"),
        (CLEAN, "workers: 8", "workers: 0", "p.yaml:1: workers: expected `int` >= 1"),
        (CLEAN, "workers: 8", "workers: 2.5", "whole number"),
        (CLEAN, "2000000", "200.000", "could be 200 or 200000"),
        (CLEAN, "0.0001", "0,0001", "p.yaml:10: .*Write a point"),
        (CLEAN, "0.0001", ".nan", "expected a number"),
        (CLEAN, "htop: false", "workers: 2", "p.yaml:3: workers: already has another value, at p.yaml:1"),
        (CLEAN, "  id", "\tid", "p.yaml:5: .*tab"),
        (CLEAN, "  id: CartPole-v1", "  batch: 3", "p.yaml:4: env: the key 'id' is missing"),
        (CLEAN, "8", "!!python/object/apply:os.system [true]", "tags"),
        (CLEAN, "htop: false", "version: 3", "Upgrade"),
        (CLEAN, "htop: false", "extend: p.yaml", "p.yaml:3: extend"),
        (CLEAN, CLEAN, "", "expected lines"),
        (OWN, "[learner]", "[lerner]", r"p.yaml:6: processes.actor.after: .* 'learner'\?"),
        (CLEAN, "name: feudal", "name:", "p.yaml:7: agent.name: has no value"),
        (CLEAN, "workers: 8", "workers:\xa08", "no-break space"),
        (CLEAN, CLEAN, f"```yaml\n{CLEAN}```", "Remove the ```"),
        (OWN, "python main.py", "python\xa0main.py", "p.yaml:9: .*no-break space"),
        (OWN, "python main.py", "python main.py \u2014fast", "plain quote or dash"),
        (OWN, "[learner]", "[actor]", "circle"),
        (OWN, "on-failure", "on-fail", r"'on-failure'\?"),
        (OWN, "python main.py", "python main.py > log", "p.yaml:9: .*no shell"),
        (OWN, "python main.py", "A=1 python main.py", "under `environ`"),
        (OWN, "python main.py", "python 'main.py", "closing quotation"),
        (OWN, "python main.py", "python {vars.lr}", "not under `vars`"),
        (OWN, "  actor:", "  '#(rm) x':", "name a process"),
        (OWN, "environ:", "agent: {memory: 3}\nenviron:", "only to the built-in"),
    ],
)
def test_a_wrong_profile_is_refused_with_its_place_and_cause(read, clean, old, new, message):
    with pytest.raises(UserError, match=message):
        read(clean.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#" * 2**21, "1 MiB"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: " + "[" * 40 + "]" * 40, "nested"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "aliases"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200)), "nested"),
        ("a: &a [*a]", "refers to nothing"),
        ("description: caf\xe9".encode("latin-1"), "UTF-8"),
    ],
    ids=["size", "great depth", "depth", "alias bomb", "alias depth", "alias loop", "latin-1"],
)
def test_limits(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@given(st.integers(0, len(OWN) - 1), st.integers(0, 6), st.text("{}[]:,-&*!?|>'\" \n\t<#a1~", max_size=5))
def test_any_slip_of_the_hand_gives_a_profile_or_a_clear_refusal(tmp_path_factory, at, removed, typed):
    path = tmp_path_factory.getbasetemp() / "slip.yaml"
    path.write_text(OWN[:at] + typed + OWN[at + removed :])
    try:
        assert load.load_profile(path).processes
    except UserError as error:
        assert str(error).startswith(f"{path}:")


def test_set_overrides_by_dotted_key(read):
    profile = read(CLEAN, "optimizer.learning_rate=3e-4", "steps=null", "env.options.g=1e-2")
    assert (profile.optimizer.learning_rate, profile.steps) == (3e-4, None)
    assert read(CLEAN, "env.id=rlaunch/SparseMaze-v0", "env.size=[84, 84]").env.size == (84, 84)
    assert profile.env.options == {"g": 0.01} and profile.env.id == "CartPole-v1"
    with pytest.raises(UserError, match=r"--set: agent.gama: .* 'gamma'\?"):
        read(CLEAN, "agent.gama=1")


def test_extend_merges_key_by_key_and_may_hide_a_shipped_name(read, tmp_path):
    shipped = load.load_profile(load.locate("pong-a3c"))
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/pong-a3c.yaml").write_text("extend: pong-a3c\nagent: {memory: 7}")
    profile = read("extend: pong-a3c\nagent: {gamma: 0.5}")
    assert (profile.agent.memory, profile.agent.gamma, profile.agent.rollout) == (7, 0.5, shipped.agent.rollout)
    assert load.load_profile(load.locate("pong-feudal")).agent.memory != 7


def test_the_listing_says_what_each_shipped_profile_has_reached(cli):
    cli.write("profiles/pong-a3c.yaml", "extend: pong-a3c\nagent: {memory: 7}")
    cli.write("profiles/pong-feudal.yaml", (load.SHIPPED / "pong-feudal.yaml").read_text())  # as in a clone
    listed = {entry["name"]: entry["shown"] for entry in cli.json("profiles")}
    assert listed == SHOWN | {"pong-a3c": None}  # nothing has been shown of the user's own


@pytest.mark.parametrize("name", load.available())
def test_a_printed_profile_reads_back_the_same(read, name):
    printed = editable_yaml(load.load_profile(load.locate(name)))
    assert editable_yaml(read(printed)) == printed
    assert load.amend(read(printed), []) == read(printed)


def test_bad_arguments_exit_2_and_start_nothing(cli):
    assert "'pong-feudal'?" in cli.refused("up", "pong-fuedal")
    assert "[red]a;b" in cli.refused("up", "pong-a3c", "--name", "[red]a;b")
    assert "no Python interpreter" in cli.refused("up", "pong-a3c", "--python", "nowhere")
    assert "--steps: steps" in cli.json("up", "pong-a3c", "--steps", "many", code=2)["error"]
    assert "no runs" in cli.refused("attach")
    assert not cli.home.exists()


def test_gpus_and_cores():
    mask = {"CUDA_VISIBLE_DEVICES": "4, GPU-1f,2,-1,7"}
    assert select_gpus("2,1", mask) == ["2", "GPU-1f"]
    with pytest.raises(UserError, match="Choose from 0 to 2"):
        select_gpus("4", mask)
    with pytest.raises(UserError, match="unset CUDA_VISIBLE_DEVICES"):
        select_gpus("0", {"CUDA_VISIBLE_DEVICES": ""})
    for wrong in ("9000", "3-1", "a", ""):
        with pytest.raises(UserError, match="--cpus"):
            parse_cores(wrong)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90m", 5400), ("1.5H", 5400), ("1h 30min", 5400), ("1:30:00", 5400), ("2d", 172_800)],
)
def test_a_time_is_written_in_seconds_or_with_a_unit(text, seconds):
    assert profile_with("cartpole-a3c", f"time_limit={text}").time_limit == seconds


def test_hours_and_minutes_are_not_guessed_from_two_numbers():
    with pytest.raises(UserError, match="such as 90m"):
        profile_with("cartpole-a3c", "time_limit=1:30")


def test_a_name_under_vars_may_hold_dots(tmp_path):
    (path := tmp_path / "p.yaml").write_text("vars: {agent: {lr: 1, n: 2}, a.b: 3}\nprocesses: {job: {command: x}}")
    assert profile_with(path, "vars.agent.n=", "vars.a.b=-4").vars == {"agent.lr": "1", "agent.n": "", "a.b": "-4"}
