"""Which runs a comparison pools, and what it calls them."""

import msgspec
import pytest
from script_runs import ScriptRun, line

from rlaunch.common.errors import UserError
from rlaunch.results.comparison import compare


@pytest.fixture
def runs(tmp_path):
    def make(*described):
        """Each is a command, then settings, and last the manifest's fields."""
        made = []
        for number, (*words, fields) in enumerate(described):
            made.append(ScriptRun(tmp_path / f"r{number}", *words, **fields).log(line(1, 3)).finish())
        return made

    return make


@pytest.mark.parametrize(
    "first, second",
    [
        (["python t.py --seed {seed}", "seed=1"], ["python t.py --seed {seed}", "seed=2"]),
        (["python t.py --seed 1"], ["python t.py --seed {seed}"]),
        (["python t.py --seed=1 --lr 3"], ["python t.py --seed=22 --lr 3"]),
        (["python t.py train.seed=1"], ["python t.py train.seed=2"]),
        (["python t.py {vars.seed}", "vars.seed=1"], ["python t.py {vars.seed}", "vars.seed=2"]),
        (["CUDA_VISIBLE_DEVICES=0 python t.py", "cpus=0"], ["CUDA_VISIBLE_DEVICES=1 python t.py", "htop=false"]),
        (["KEY=same python t.py"], ["KEY=same python t.py", "slurm.partition=gpu"]),
    ],
)
def test_runs_that_differ_in_seed_and_placement_are_pooled(runs, first, second):
    assert [group.runs for group in compare(runs([*first, {}], [*second, {}])).groups] == [["r0", "r1"]]


@pytest.mark.parametrize(
    "first, second, labels",
    [
        (["python t.py --lr 0.1 --seed 1", {}], ["python t.py --lr 0.2 --seed 2", {}], ["lr=0.1", "lr=0.2"]),
        (["python t.py --num-seeds 1", {}], ["python t.py --num-seeds 2", {}], ["num-seeds=1", "num-seeds=2"]),
        (["python t.py", {}], ["python t.py", "vars.gain=2", {}], ["r0", "gain=2"]),
        (["LR=secret1 python t.py", {}], ["LR=secret2 python t.py", {}], ["LR=<hidden 1>", "LR=<hidden 2>"]),
        (["python t.py", {}], ["python t.py", "processes.main.environ.K=secret", {}], ["r0", "K=<hidden 1>"]),
        (["python t.py", {}], ["python t.py", {"source": "base@500"}], ["r0", "from=base@500"]),
        (["python t.py", {"code": "a" * 12}], ["python t.py", {"code": "b" * 12}], ["code=aaaaaaa", "code=bbbbbbb"]),
        (["python t.py a b", {}], ["python t.py b a", {}], ["r0", "r1"]),
    ],
)
def test_any_other_difference_keeps_runs_apart_and_no_secret_shows(runs, first, second, labels):
    compared = compare(runs(first, second))
    assert [group.label for group in compared.groups] == labels
    assert b"secret" not in msgspec.json.encode(compared)


def test_a_typed_seed_is_the_runs_seed(runs):
    assert compare(runs(["python t.py --seed 7", {"seed": 123}])).runs[0].seed == 7


@pytest.mark.parametrize(
    "command, key",
    [("python t.py --env-id {vars.x} {vars.lr}", None), ("python t.py {vars.x} {vars.lr}", "vars.x")],
)
def test_a_method_is_followed_across_tasks(runs, command, key):
    made = runs(*([command, f"vars.x={task}", f"vars.lr={lr}", {}] for task in ("Ant", "Hop") for lr in (1, 2)))
    compared = compare(made, task_key=key, legend=["slow", "fast"])
    assert [group.label for group in compared.groups] == ["Ant: slow", "Ant: fast", "Hop: slow", "Hop: fast"]
    assert [(one.label, one.tasks) for one in compared.aggregates] == [
        ("slow", ["Ant", "Hop"]),
        ("fast", ["Ant", "Hop"]),
    ]
    with pytest.raises(UserError, match=r"give 2 different name.*lr=1; lr=2"):
        compare(made, task_key=key, legend=["one"])


def test_a_damaged_run_is_left_out_and_named(runs):
    good, bad = runs(["python t.py", {}], ["python t.py", {}])
    (bad.path / "scalars" / "0.points").write_bytes(b"")
    compared = compare([good, bad])
    assert compared.groups[0].runs == ["r0"] and "cut short" in compared.skipped["r1"]
