"""Extending a variable under `environ`, and the warning about a `$NAME` that stays text."""

import json

import pytest
from harness import python
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.config.placeholders import environ_warnings, escape, fill, overlay
from rlaunch.config.schema import Profile


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (("$LIB", "/opt/sim"), "/lib:/opt/sim"),
        (("${LIB}/x", "{run_dir}/y"), "/lib/x:/run/y"),
        (("$UNSET", "$EMPTY/lib", "/opt/sim"), "/opt/sim"),  # an empty item would mean the current folder
        (("$UNSET",), None),
        (("$TRICKY",), "{run_dir}$LIB"),
    ],
)
def test_a_list_is_a_search_path(items, expected):
    caller = {"LIB": "/lib", "EMPTY": "", "TRICKY": "{run_dir}$LIB"}
    assert overlay(caller, {"LIB": items}, {"run_dir": "/run"}).get("LIB") == expected


@given(st.lists(st.sampled_from(["{", "}", "$", "seed", "{seed}", "{vars.brace}", "{port.a}", " "])).map("".join))
def test_escaped_text_comes_back_as_it_was(text):
    assert fill(escape(text), {"seed": "1", "port.a": "2"}) == text


def test_a_password_with_a_dollar_sign_is_neither_warned_of_nor_shown():
    profile = Profile(environ={"TOKEN": "pa$sword", "DATA": "$HOME/secret"})
    (warning,) = environ_warnings(profile, {"HOME": "/h"})
    assert "environ.DATA holds $HOME as literal text" in warning and "secret" not in warning


def test_a_process_builds_on_the_profile_which_builds_on_the_caller(cli):
    report = python("import json, os; json.dump(dict(os.environ), open('got', 'w'))")
    shared = {"environ": {"LIB": ["$LIB", "/profile"], "TEXT": "$LIB:/more"}}
    profile = cli.profile(settings=shared, job={"command": report, "environ": {"LIB": ["/own", "$LIB"]}})
    done = cli.run("up", profile, "--mode", "child", env={"LIB": "/caller"})
    got = json.loads(cli.read("got"))
    assert (got["LIB"], got["TEXT"]) == ("/own:/caller:/profile", "$LIB:/more")
    assert "environ.TEXT holds $LIB as literal text" in done.stderr
