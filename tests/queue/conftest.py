import os

import pytest
from ssh_hosts import lab as lab


class Driver:
    """A stand-in for nvidia-smi, with the fields and values of its --help-query-gpu and --help-query-compute-apps."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "nvidia-smi").write_text(
            f"#!/bin/sh\ncd '{folder}'\ncase $1 in --query-gpu=name) sed 's/.*/NVIDIA A100/' cards;;\n"
            "--query-gpu=uuid,*) sed 's/^[0-9]*, \\([^,]*\\),.*/\\1, 24564, Disabled/' cards;;\n"
            "--query-gpu=*) cat cards;; --query-compute-apps=*) cat apps;; esac\n"
        )
        (folder / "nvidia-smi").chmod(0o755)
        self.path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        self.show()

    def show(self, *cards, apps=()):
        """A card is its memory in use, its load, its compute mode and its MIG mode."""
        cards = cards or ["4, 0, Default, Disabled"] * 2
        self._write("cards", (f"{number}, GPU-{number}abc, {card}" for number, card in enumerate(cards)))
        self._write("apps", (f"GPU-{number}abc, {pid}" for number, pid in apps))

    def _write(self, name, lines):
        (self.folder / "draft").write_text("".join(f"{line}\n" for line in lines))
        (self.folder / "draft").replace(self.folder / name)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = Driver(tmp_path / "driver")
    monkeypatch.setenv("PATH", driver.path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return driver
