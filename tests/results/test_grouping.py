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
        (["python t.py --seed 1 --logdir logs/v1/seed1"], ["python t.py --seed 2 --logdir logs/v1/seed2"]),
        (
            ["python t.py seed=3 hydra.run.dir=o/3 exp_name=ppo_3"],
            ["python t.py seed=14 hydra.run.dir=o/14 exp_name=ppo_14"],
        ),
        (["python t.py --seed 1 --env-seed 1 runs/1"], ["python t.py --seed 2 --env-seed 2 runs/2"]),
        (
            ["python t.py {vars.out}", "vars.out=a1", "vars.seed=1"],
            ["python t.py {vars.out}", "vars.out=a2", "vars.seed=2"],
        ),
        (["python t.py --seed 1 --logdir a --lr 1e-3"], ["python t.py --seed 2 --logdir b --lr 0.001"]),
        (["python t.py --a 1 --b=2"], ["python t.py --b 2 --a 1"]),
        (["python t.py"], ["python t.py", "metrics.tag=charts/episodic_return"]),
    ],
)
def test_runs_that_differ_in_seed_and_placement_are_pooled(runs, first, second):
    assert [group.runs for group in compare(runs([*first, {}], [*second, {}])).groups] == [["r0", "r1"]]


@pytest.mark.parametrize(
    "first, second, labels",
    [
        (["python t.py --lr 0.1 --seed 1", {}], ["python t.py --lr 0.2 --seed 2", {}], ["lr=0.1", "lr=0.2"]),
        (["python t.py --num-seeds 1", {}], ["python t.py --num-seeds 2", {}], ["num-seeds=1", "num-seeds=2"]),
        (["python t.py", {}], ["python t.py", "vars.gain=2", {}], ["no gain", "gain=2"]),
        (["LR=secret1 python t.py", {}], ["LR=secret2 python t.py", {}], ["LR=<hidden 1>", "LR=<hidden 2>"]),
        (["python t.py", {}], ["python t.py", "processes.main.environ.K=secret", {}], ["no K", "K=<hidden 1>"]),
        (["python t.py", {}], ["python t.py", {"source": "base@500"}], ["no from", "from=base@500"]),
        (["python t.py", {"code": "a" * 12}], ["python t.py", {"code": "b" * 12}], ["code v1", "code v2"]),
        (["python t.py a b", {}], ["python t.py b a", {}], ["python t.py a b", "python t.py b a"]),
        (
            ["python t.py", {"variables": {"LR": "1"}}],
            ["python t.py", {"variables": {"LR": "100"}}],
            ["LR=1", "LR=100"],
        ),
        (
            ["python t.py", {"packages": {"lib": "1.0"}}],
            ["python t.py", {"packages": {"lib": "2.0"}}],
            ["lib=1.0", "lib=2.0"],
        ),
        (
            ["python t.py --seed 1 --cfg exp1.yaml", {}],
            ["python t.py --seed 2 --cfg exp2.yaml", {}],
            ["cfg=exp1.yaml", "cfg=exp2.yaml"],
        ),
        (
            ["python t.py --seed 1 runs/lr1/x", {}],
            ["python t.py --seed 2 runs/lr2/x", {}],
            ["runs/lr1/x", "runs/lr2/x"],
        ),
        (["python t.py --logdir a", {}], ["python t.py --logdir b", {}], ["logdir=a", "logdir=b"]),
        (["python t.py --seed 1 --n 1", {}], ["python t.py --seed 2 --n 2", {}], ["n=1", "n=2"]),
        (
            ["python t.py --lr 1 --lr 2", {}],
            ["python t.py --lr 2 --lr 1", {}],
            ["python t.py lr=1 lr=2", "python t.py lr=2 lr=1"],
        ),
        (["python t.py --lr 1 --logdir a", {}], ["python t.py --lr 2 --logdir b", {}], ["lr=1", "lr=2"]),
        (
            ["python t.py --lr 1", {"code": "a"}],
            ["python t.py --lr 2", {"code": "b"}],
            ["lr=1 code v1", "lr=2 code v2"],
        ),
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


def test_only_a_package_in_two_versions_parts_runs(runs):
    packages = [{"torch": "2.6.0+cpu", "pip": "23"}, {"torch": "2.6.0+cu124", "pip": "24", "ipdb": "1"}]
    assert len(compare(runs(*(["python t.py", {"packages": own}] for own in packages))).groups) == 1


def test_a_long_list_of_differences_is_cut_to_those_that_part_the_rows(runs):
    def command(width, rate):
        return f"python t.py --hidden-layer-width {width} --second-layer-width {width} --learning-rate {rate}"

    compared = compare(runs([command(64, 1), {}], [command(64, 2), {}], [command(128, 2), {"profile": "train"}]))
    assert [group.label for group in compared.groups] == [
        "hidden-layer-width=64 learning-rate=1",
        "hidden-layer-width=64 learning-rate=2",
        "hidden-layer-width=128",
    ]
