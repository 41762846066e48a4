"""Asking another interpreter."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from rlaunch.common.errors import UserError
from rlaunch.machine.python import NoAnswerError, NoInterpreterError, ask, describe

QUESTIONS = """
import os, time
from rlaunch.common.errors import RunError

def echo(value):
    print("noise")
    return value

def refuse():
    raise RunError("no")

def crash():
    yield 1
    os._exit(9)

def hang():
    time.sleep(600)
"""
OLD_PYTHONS = sorted(Path.home().glob(".pyenv/versions/3.[67].*/bin/python"), reverse=True)


def test_an_answer_a_refusal_a_crash_and_a_hang_are_told_apart(tmp_path):
    (tmp_path / "questions.py").write_text(QUESTIONS)

    def asking(function, *arguments, **options):
        return ask(
            sys.executable, f"questions:{function}", *arguments, environ={"PYTHONPATH": str(tmp_path)}, **options
        )

    assert asking("echo", {"é": [None, 1.5]}) == {"é": [None, 1.5]}
    with pytest.raises(UserError, match=r"^no$") as refusal:
        asking("refuse")
    with pytest.raises(NoAnswerError, match="status 9") as crash:
        asking("crash")
    with pytest.raises(NoAnswerError, match="still busy"):
        asking("hang", timeout=0.1)
    with pytest.raises(NoInterpreterError, match="--python"):
        describe(shutil.which("true"), {})
    assert refusal.value.exit_status == 1 and crash.value.items == [1]


@pytest.mark.skipif(not OLD_PYTHONS, reason="needs Python 3.6 or 3.7")
def test_an_old_python_describes_itself():
    assert describe(str(OLD_PYTHONS[-1]), os.environ).packages()["python"].startswith(("3.6", "3.7"))
