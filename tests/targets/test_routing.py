"""Which machine a command goes to, and what arrives there."""

import inspect
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from rlaunch.cli import app, options, serving
from rlaunch.common.errors import RunError, UserError
from rlaunch.common.references import import_object
from rlaunch.runs import home
from rlaunch.runs.status import read_status
from rlaunch.targets import requests
from rlaunch.targets.hosts import Host


def command(name):
    return options.with_flag_groups(import_object(f"rlaunch.cli.commands.{app.COMMANDS[name]}"))


@pytest.fixture
def typed(far, ended_run, monkeypatch):
    """Runs a command line, while `far` has the live run `ppo`."""
    status = replace(read_status(ended_run(far.home / "ppo")), state="running")
    far.host.remember([status])
    far.answers(requests.Listed([status], []))

    def invoke(*words):
        monkeypatch.setattr(sys, "argv", ["rlaunch", *words])
        (far.home / "call").unlink(missing_ok=True)
        return CliRunner().invoke(app.make_app([words[0]]), words, catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("logs ppo actor -n 0", {"run": "ppo", "process": "actor", "lines": 0}),
        ("logs", {"run": "ppo"}),
        ("restart ppo actor", {"run": "ppo", "names": ["actor"]}),
        ("stop far:ppo a b", {"run": "ppo", "names": ["a", "b"]}),
        ("diff ppo far:old", {"first": "ppo", "second": "old"}),
        ("label far:ppo a b", {"run": "ppo", "texts": ["a", "b"]}),
        ("down --host far far:other", {"run": "other"}),
        ("clean ppo far:old --yes", {"runs": ["ppo", "old"], "yes": True}),
        ("status --host far --state failed", {"states": ["failed"]}),
        ("profile ppo ps -o ~/flame.svg", {"run": "ppo", "process": "ps", "path": "~/flame.svg"}),
    ],
)
def test_a_command_arrives_as_its_arguments(far, typed, words, arguments):
    assert typed(*words.split()).exit_code == 0
    call = far.got("call")
    assert (call["command"], call["arguments"]) == (words.split()[0], arguments)
    assert call["outlives_link"] == (call["command"] in ("label", "down", "clean", "restart", "stop"))
    values = serving.typed_arguments(command(call["command"]), call["arguments"])
    assert {name: values[name] for name in arguments} == {
        k: Path(v) if k == "path" else v for k, v in arguments.items()
    }


@pytest.mark.parametrize("name", app.COMMANDS)
def test_every_parameter_has_a_type_that_can_be_sent(name):
    parameters = inspect.signature(command(name)).parameters
    defaults = {key: one.default for key, one in parameters.items() if one.default is not one.empty}
    optional = inspect.Signature([parameters[key] for key in defaults])

    def stand_in(**values): ...

    stand_in.__signature__ = optional
    assert serving.typed_arguments(stand_in, requests.decode(requests.encode(defaults), dict)) == defaults


def test_a_local_run_wins_its_name_and_asks_no_host(far, typed, ended_run):
    ended_run(home.home() / "runs/ppo")
    result = typed("label", "ppo", "mine")
    assert "The one on far is far:ppo" in result.output and not (far.home / "call").exists()
    assert home.find_run("ppo").labels.read() == ["mine"] and not (far.home / "request").exists()


def test_names_that_disagree_on_the_machine_are_refused(far, typed, ended_run):
    ended_run(home.home() / "runs/local")
    for words, problem in {
        "clean local ppo --yes": "on different machines",
        "run --after ppo -- true": "Add --host far",
        "queue --first far:ppo": "Add --host far",
        "logs near:ppo --host far": "--host names far",
        "logs --host-python /bin/python": "Add --host NAME",
        "sweep --host far --hosts a,b -- true": "Choose one",
    }.items():
        with pytest.raises(UserError, match=problem):
            typed(*words.split())
        assert not (far.home / "call").exists()
    assert home.listed_run("local")


def test_a_host_gets_no_variable_that_it_asks_for_by_itself(far, typed, monkeypatch):
    monkeypatch.setenv("SENT_BEFORE", "a")
    monkeypatch.setenv("PRIVATE", "b")
    far.host.expect_runs(["SENT_BEFORE"])
    sent = []

    def ask(host, request, kind, **limits):
        sent.append(request)
        prepared = requests.Prepared("", "", None, requests.StoredCall("1"))
        answers = {requests.InputsOf: requests.Inputs(["SENT_BEFORE", "PRIVATE"], []), requests.Prepare: prepared}
        return answers.get(type(request), requests.Listed([], []))

    monkeypatch.setattr(Host, "ask", ask)
    assert "PRIVATE will not be sent" in typed("resume", "ppo").output
    assert [request.call.environ for request in sent if isinstance(request, requests.Prepare)] == [{"SENT_BEFORE": "a"}]
    assert far.got("call")["type"] == "StoredCall", "so the host's `ps` shows no value"


def test_another_version_is_named_and_no_flag_is_dropped(here):
    for given in ({"new_flag": True}, {"lines": "many"}):
        with pytest.raises(RunError, match="Install one version"):
            serving.typed_arguments(command("logs"), given)
    for text in ('{"type": "Describe", "format": 1}', '{"type": "New", "format": 2}', "[]", ""):
        assert "Install one version" in serving.answer_to(text).error
