"""Importing tmuxp files and Procfiles."""

import yaml

from rlaunch.config.formats.importing import convert

TMUXP = """\
session_name: a3c
start_directory: /data/project
before_script: ./setup.sh
shell_command_before: [source venv/bin/activate]
windows:
  - window_name: ps
    layout: tiled
    panes:
      - shell_command: [cd src, export SEED=010, CUDA_VISIBLE_DEVICES= python worker.py --job-name 'p s']
  - window_name: my workers
    panes: [python w.py | tee log, blank, htop]
"""


def test_import_tmuxp(tmp_path):
    (tmp_path / "s.yaml").write_text(TMUXP)
    text, left_out = convert(tmp_path / "s.yaml")
    profile = yaml.safe_load(text)
    assert profile["python"] == "/data/project/venv/bin/python"
    assert profile["processes"] == {
        "ps": {
            "command": ["python", "worker.py", "--job-name", "p s"],
            "environ": {"SEED": "010", "CUDA_VISIBLE_DEVICES": ""},
            "cwd": "/data/project/src",
        },
        "my-workers-0": {"command": ["bash", "-c", "python w.py | tee log"], "cwd": "/data/project"},
        "my-workers-2": {"command": ["htop"], "cwd": "/data/project", "optional": True},
    }
    assert [item.split()[0] for item in left_out] == ["before_script.", "layout", "'my"]


def test_an_imported_procfile_runs(cli):
    (cli.folder / "Procfile").write_bytes(
        b"\xef\xbb\xbf# jobs\r\nweb: echo port $PORT > out\r\n\r\njob: A=1 printenv A\r\n"
    )
    cli.write(".env", "B=2")
    assert ".env" in cli.run("import", "Procfile", "-o", "profiles/mine.yaml").stderr
    assert "job | 1" in cli.run("up", "mine", "--mode", "child").stdout
    assert cli.read("out") == f"port {cli.dir('mine').manifest().ports['web']}\n"
    assert "exists" in cli.refused("import", "Procfile", "-o", "profiles/mine.yaml")
