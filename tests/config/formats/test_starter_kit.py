"""Experiments of the Procgen starter kit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.common.errors import UserError
from rlaunch.config import document, load
from rlaunch.config.formats import starter_kit
from rlaunch.launch.chosen import with_choices

EXPERIMENT = """\ufeffmine:
  env: procgen_env_wrapper
  run: PPO
  stop: {timesteps_total: 8e6}
  checkpoint_freq: 100
  config:
    env_config: {env_name: Fruitbot, num_levels: 5, paint_vel_info: False, rand_seed: 1}
    lambda: 0.9
    lr: 5.0e-4
    sgd_minibatch_size: 2048
    train_batch_size: 16384
    rollout_fragment_length: 256
    observation_filter: NoFilter
    observation_filter: "NoFilter"
    explore: True,
    grad_clip: null
    model: {custom_model: impala_cnn_tf, custom_options: {}}
    num_workers: 600
    num_envs_per_worker: 1
    num_gpus: 0.3
""".replace("\n", "\r\n")


def translated(tmp_path, text):
    (tmp_path / "kit.yaml").write_text(text)
    notices = []
    return load.load_profile(tmp_path / "kit.yaml", tell=notices.append), "\n".join(notices)


@pytest.mark.parametrize("workers", [[], ["--workers", 8]])
def test_an_experiment_is_fitted_to_the_machine_with_its_batch(cli, workers):
    done = cli.run("up", cli.write("kit.yaml", EXPERIMENT), *workers, "-n", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    settings = json.loads(done.stdout)["settings"]
    env, agent = settings["env"], settings["agent"]
    assert (settings["workers"] * env["batch"], agent["rollout"], agent["ppo"]["minibatches"]) == (64, 256, 8)
    assert (env["procgen"]["num_levels"], agent["gae_lambda"], agent["impala"]) == (5, 0.9, [16, 32, 32])
    assert "ignores: checkpoint_freq, env_config.rand_seed, explore, model.custom_options" in done.stderr
    assert "asks for 600 worker(s) and 0.3 GPU(s)" in done.stderr and settings["gpus"] is None


@pytest.mark.parametrize(("name", "normalise"), [("NoFilter", False), ("MeanStdFilter", True)])
def test_the_preprocessing_is_kept(tmp_path, name, normalise):
    text = f"mine: {{run: PPO, env: stacked_procgen_env, config: {{observation_filter: {name}}}}}"
    profile, notices = translated(tmp_path, text)
    assert (profile.agent.normalise, profile.env.frames, profile.agent.clip_rewards) == (normalise, 4, False)
    assert not profile.agent.normalises_rewards and ("measured once" in notices) == normalise


def test_what_is_replaced_is_named(tmp_path):
    text = (
        "mine: {run: PPO, config: {lr_schedule: [[0, 1]], model: {custom_model: my_lstm, custom_preprocessor: crop}}}"
    )
    notices = translated(tmp_path, text)[1]
    for name in ("lr_schedule", "'my_lstm' is replaced", "'crop'", "envs/procgen_env_wrapper.py", "callbacks.py", "KL"):
        assert name in notices


@given(st.integers(1, 1000), st.integers(1, 100_000), st.integers(0, 64), st.integers(1, 64))
def test_the_rollout_is_always_kept_and_the_batch_is_within_half_a_rollout(fragment, steps, workers, cores):
    config = starter_kit._Config(rollout_fragment_length=fragment, train_batch_size=steps, num_workers=workers)
    batch = starter_kit.fit_batch(config, None, cores)
    assert batch.rollout == fragment and batch.workers <= cores
    if batch.envs < starter_kit.MAX_BATCH_PER_WORKER:
        assert abs(batch.steps - max(steps, fragment)) <= fragment / 2


@pytest.mark.parametrize("command", [["profiles"], ["import"], ["doctor", "--python", "missing"]])
def test_every_command_lists_the_differences(cli, command):
    done = cli.run(*command, cli.write("kit.yaml", EXPERIMENT), code=None)
    assert "ignores: checkpoint_freq" in done.stderr and done.stderr.count("None of the kit's Python is run") == 1


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("run: PPO", "run: APEX", "kit.yaml:3: run: rlaunch has no 'APEX'"),
        ("Fruitbot", "frutbot", "kit.yaml:7: .*Did you mean 'fruitbot'"),
        ("5.0e-4", "fast", "kit.yaml:9: config.lr: expected a number"),
        ("lambda: 0.9", "lr: 1", "kit.yaml:9: .*already has another value"),
    ],
)
def test_a_wrong_experiment_is_refused_with_its_line(tmp_path, right, wrong, message):
    (tmp_path / "kit.yaml").write_text(EXPERIMENT.replace(right, wrong))
    with pytest.raises(UserError, match=message):
        load.load_profile(tmp_path / "kit.yaml")


def test_a_grid_is_a_sweep_and_never_one_run(tmp_path):
    text = (
        "mine: {run: PPO, config: {lr: {grid_search: [1.0e-4, 5.0e-4]}, env_config: {env_name: {grid_search: [maze]}}}}"
    )
    with pytest.raises(UserError, match=r"grid_search over optimizer\.learning_rate, env\.id.*rlaunch sweep"):
        translated(tmp_path, text)
    root = document.read_mapping(tmp_path / "kit.yaml")
    assert starter_kit.grid(root) == {"optimizer.learning_rate": ["1.0e-4", "5.0e-4"], "env.id": ["maze"]}
    assert starter_kit.translate(root, 1, 1, 0, print, given=starter_kit.grid(root))["env"]["id"] == "maze"
    for ignored in ("kl_coeff", "lr_schedule"):
        with pytest.raises(UserError, match=f"kit.yaml:1: {ignored}: rlaunch cannot sweep this grid_search"):
            translated(tmp_path, f"mine: {{run: PPO, config: {{{ignored}: {{grid_search: [0, 1]}}}}}}")


def test_no_chosen_setting_joins_an_experiments_own(tmp_path):
    translated(tmp_path, EXPERIMENT)
    (path,) = tmp_path.glob("*.yaml")
    assert load.load_profile(path, choose=with_choices) == load.load_profile(path)
