"""Who may start, and on which GPUs."""

import os
import tempfile
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.command import command_profile
from rlaunch.config.load import parse_assignment
from rlaunch.launch import start
from rlaunch.launch.memory import GIB
from rlaunch.machine import gpus
from rlaunch.machine.gpus import Card
from rlaunch.queue import control
from rlaunch.queue.line import Entry, Queue, turns
from rlaunch.queue.room import Claim, Needs, Room, needs_of

IDLE = "4, 0, Default, Disabled"
POOL = {"0": "0", "1": "1"}


def needs(*settings, pooled=False, **environ):
    return needs_of(command_profile(["true"], [*map(parse_assignment, settings)]), os.environ | environ, pooled)


def room(*live, cores=4, memory=8 * GIB):
    made = Room(cores, live)
    made.available_memory = memory
    return made


def entry(name, parallel=None, running=0, **wanted):
    kind = "sweep" if parallel else "run"
    return Entry(kind=kind, name=name, needs=Needs(**wanted), parallel=parallel, running=running)


def waits(entries, machine):
    return [turn.waits_for for turn in turns(entries, machine)]


def test_small_runs_do_not_pass_a_large_one_but_use_what_it_leaves():
    busy = room(Claim(name="a", cores=2, gpus=["0"]))
    assert waits([entry("large", cores=4), entry("small")], busy) == ["4 cores (2 free)", "large to start"]
    line = [entry("gpu", gpus=1, pool={"0": "0"}), entry("small"), entry("third")]
    assert waits(line, busy) == ["1 GPU (GPU 0 is for a)", None, "small to start"]


def test_a_run_with_more_processes_than_cores_has_the_machine_to_itself():
    assert waits([entry("huge", cores=9), entry("small")], room()) == [None, "huge to start"]


def test_pinned_runs_wait_only_for_their_own_cores():
    line = [entry("same", pinned=[0]), entry("other", pinned=[1])]
    assert waits(line, room(Claim(name="a", pinned=[0]))) == ["1 core (0 free)", None]


def test_memory_that_a_run_has_not_taken_yet_is_kept_for_it():
    machine = room(Claim(name="a", memory=6 * GIB), memory=7 * GIB)
    machine.memory_in_use = {"a": 1 * GIB}
    assert waits([entry("fits", memory=2 * GIB)], machine) == [None]
    assert waits([entry("not", memory=3 * GIB)], machine) == ["3.0 GiB of memory (2.0 GiB free)"]


def test_a_run_that_waits_for_other_people_holds_nobody_up(driver):
    driver.show(IDLE, "900, 0, Default, Disabled", apps=[(1, 4242)])
    line = [
        Entry(kind="run", name=name, needs=needs(f"gpus={gpus}")) for name, gpus in [("2", "auto:2"), ("1", "auto")]
    ]
    assert waits(line, room()) == ["2 GPUs (GPU 1 is used by process 4242)", None]


def test_a_sweep_with_parallel_ignores_the_cores_but_starves_nobody():
    sweep, own = entry("s", parallel=9, running=4), Claim(name="s-1", cores=4, sweep="s")
    assert waits([sweep], room(own)) == [None]
    assert waits([entry("large", cores=4), sweep], room(own))[1] == "large to start"
    assert waits([entry("large", cores=4), sweep], room(own, Claim(name="unrelated")))[1] is None
    assert waits([replace(sweep, running=9)], room(own)) == ["one of its 9 running runs to end"]


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        ("20000, 0, Default, [N/A]", "has 20,000 MiB in use"),
        ("558, 78, Default, [N/A]", "has 558 MiB in use"),
        ("[Insufficient Permissions], [N/A], Default, Enabled", "is split into MIG instances"),
        ("0, 0, Prohibited, Disabled", "is closed to computing"),
        ("700, 3, Default, [N/A]", None),  # a desktop
        ("[N/A], [Not Supported], Exclusive_Process, [N/A]", None),
    ],
)
def test_the_drivers_report_decides_which_gpu_is_free(driver, first, reason):
    driver.show(first, IDLE)
    assert room().fit_gpus(needs("gpus=auto"), []).gpus == ["1" if reason else "0"]
    assert room().fit_gpus(needs("gpus=auto:2"), []).lacks == ([f"2 GPUs (GPU 0 {reason})"] if reason else [])


@pytest.mark.parametrize(
    ("used", "program", "reason"),
    [
        (2900, "4242, 258, /usr/libexec/gnome-remote-desktop-daemon", None),
        (900, "4242, 600, /opt/google/chrome/chrome --type=gpu-process --flags=a,b", None),
        (9000, "4242, 258, /usr/bin/kwin_wayland", "has 9,000 MiB in use"),
        (400, "4242, 300, /home/a/venv/bin/python3", "is used by process 4242"),
        (3000, "4242, 2500, ./solver", "is used by process 4242"),
        (400, "4242, [N/A], [Not Found]", "is used by process 4242"),
    ],
)
def test_a_desktop_does_not_make_a_card_busy(driver, used, program, reason):
    driver.show(f"{used}, 1, Default, [N/A]", apps=[(0, program)])
    assert room().fit_gpus(needs("gpus=auto"), []).lacks == ([f"1 GPU (GPU 0 {reason})"] if reason else [])


def test_a_mask_from_the_shell_holds_its_gpus_unless_it_is_the_users_whole_range(driver):
    pinned, everything = Claim(name="a", masked=["0"]), Claim(name="a", masked=["0", "1"])
    assert room(pinned).fit_gpus(needs("gpus=auto"), [pinned]) == ([], ["1"])
    assert room(pinned).fit_gpus(needs("gpus=auto", CUDA_VISIBLE_DEVICES="0"), [pinned]).lacks
    assert room(everything).fit_gpus(needs("gpus=auto"), [everything]) == ([], ["0"])


def test_warnings_are_no_gpus_and_an_unknown_count_is_not_zero(driver):
    program = driver.folder / "nvidia-smi"
    program.write_text(program.read_text() + "echo 'WARNING: infoROM is corrupted at gpu 0000:3B:00.0'")
    assert gpus.known_gpus({}) == ["0", "1"] and len(gpus.driver_report()) == 2
    program.write_text("#!/bin/sh\nexit 9")
    assert gpus.known_gpus({}) is None and gpus.known_gpus({gpus.MASK: ""}) == []


def test_numbers_in_a_mask_mean_the_cards_that_nvidia_smi_shows():
    for environ, dealt in (
        ({}, ["1"]),
        ({gpus.MASK: "0,1"}, ["1"]),
        ({gpus.MASK: "1"}, None),
        ({gpus.ORDER: "FASTEST_FIRST"}, ["1"]),
    ):
        assert gpus.with_mask(environ, dealt) == {gpus.MASK: "1", gpus.ORDER: "PCI_BUS_ID"}
    own = {gpus.MASK: "1", gpus.ORDER: "FASTEST_FIRST"}
    assert gpus.with_mask(own, None) == own and gpus.with_mask({}, None) == {}


def test_a_run_that_waits_for_another_or_has_a_problem_holds_no_room():
    line = [replace(entry("a", cores=4), after="x"), replace(entry("b", cores=4), problem="No disk."), entry("c")]
    assert waits(line, room()) == ["x to finish", "another try: No disk.", None]


def test_the_queue_names_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    start.up(start.Request(command_profile(["true"]), "a", mode="nohup"), hold=True)
    with Queue().changing() as line:
        line.append(entry("a"))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    assert (
        control.read_queue_status().waiting[0].waits_for
        == f"space on the disk that holds {Queue().path}, which is full"
    )


def test_a_gpu_is_shared_by_the_stated_number_of_our_own_runs(driver):
    half, holder = needs("gpus=auto:1/2"), Claim(name="a", gpus=["GPU-1a"], sharers=2, run_id="ours")

    def chosen(*live):
        return room(*live).fit_gpus(half, live).gpus

    driver.show(IDLE, "9000, 90, Default, Disabled", apps=[(1, 2**22 + 1)])  # a pid as a container sees it
    assert chosen(holder) == ["1"]
    assert chosen(holder, holder) == chosen(replace(holder, sharers=1)) == ["0"]
    driver.show(IDLE, "9000, 90, Default, Disabled", apps=[(1, os.getpid())])
    assert chosen(holder) == ["0"]
    driver.show(IDLE, "9000, 90, Exclusive_Process, Disabled")
    assert chosen(holder) == ["0"]


def test_gpus_count_within_the_mask_and_a_sweep_shares_out_the_named_ones(driver):
    assert needs("gpus=AUTO", CUDA_VISIBLE_DEVICES="1").pool == {"1": "0"}
    assert (needs("gpus=0,1").gpus, needs("gpus=0,1", pooled=True).gpus) == (2, 1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("gpus=auto:3", "needs 3 GPU.s. and nvidia-smi shows 2, so it could never start"),
        ("gpus=auto:0.5", "auto:1/4 for one GPU that four runs share"),
        ("gpus=7", "there is no GPU 7"),
        ("memory=900T", "so it could never start. Lower `memory`"),
        ("memory=8", "not a size with a unit"),
    ],
)
def test_a_run_that_could_never_start_is_refused(driver, setting, message):
    with pytest.raises(UserError, match=message):
        needs(setting)


def test_auto_needs_a_driver(driver):
    (driver.folder / "nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'; exit 6")
    with pytest.raises(UserError, match="it lists none"):
        needs("gpus=auto")


WANTS = st.builds(
    lambda cores, gpus: Needs(cores=cores, gpus=gpus[0], sharers=gpus[1], pool=POOL, any_free=True, auto=True),
    st.integers(1, 4),
    st.sampled_from([(0, 1), (1, 1), (2, 1), (1, 2), (1, 3)]),
)


@given(st.lists(WANTS, min_size=1, max_size=6), WANTS, st.randoms(use_true_random=False))
def test_nothing_is_overbooked_and_an_endless_stream_starves_no_run(first, stream, chance):
    line, live = [Entry(kind="run", name=f"first{i}", needs=one) for i, one in enumerate(first)], []
    for moment in range(200):
        line.append(Entry(kind="run", name=f"later{moment}", needs=stream))
        machine = room(*live)
        machine.cards = [Card(number, f"GPU-{number}", 0, 0, "Default", False, []) for number in POOL]
        if turn := next((turn for turn in turns(line[:12], machine) if not turn.waits_for), None):
            line.remove(turn.entry)
            wanted = turn.entry.needs
            live.append(Claim(name=turn.entry.name, cores=wanted.cores, gpus=turn.gpus, sharers=wanted.sharers))
        else:
            live.pop(chance.randrange(len(live)))
        sixths = Counter(gpu for claim in live for gpu in claim.gpus for _ in range(6 // claim.sharers))
        assert sum(claim.cores for claim in live) <= 4 and max(sixths.values(), default=0) <= 6
        if not line or not line[0].name.startswith("first"):
            return
    raise AssertionError(f"{line[0].name} never started")
