version: 1
description: FeUdal in four large rooms with one distant reward, which its manager finds and its worker
  walks to.
workers: 1
steps: 400000
seed: null
python: null
cwd: null
environ: {}
send_environ: []
gpus: null
cpus: null
memory: null
threads: 1
ports: {}
tensorboard: null
tensorboard_host: 127.0.0.1
htop: null
layout: panes
pdb: false
visualise: false
patience_steps: 300000
supervision: {max_restarts: 5, healthy_after: 120.0, stall_timeout: 60.0, stop_timeout: 10.0}
slurm:
  nodes: null
  partition: null
  account: null
  time: null
  cpus_per_node: null
  gpus_per_node: null
  memory: null
  options: []
  warning_seconds: 90
notify: {on_end: null, on_stall: null, timeout: 60.0, tracker: null, project: rlaunch}
env:
  id: rlaunch/FourRooms-v0
  batch: 8
  size: [42, 42]
  frames: 2
  atari_rows: [34, 194]
  max_steps: null
  options: {}
  procgen: {num_levels: 0, start_level: 0, distribution_mode: easy, paint_vel_info: false, use_generated_assets: false,
    center_agent: true, use_sequential_levels: false, use_backgrounds: true, restrict_themes: false, use_monochrome_assets: false}
  augment: none
  colour: false
  observations: auto
  wrappers: []
  family: null
  atari: {max_of_frames: false, noop_starts: 0, full_actions: false, life_signal: false}
  mario: {emulator: stable-retro}
  stagger: 0
agent:
  name: feudal
  convolutions:
  - {channels: 16, kernel: 6, stride: 3, padding: 0, pool: 1}
  - {channels: 32, kernel: 3, stride: 2, padding: 0, pool: 1}
  dense: [64, 64]
  activation: relu
  memory: 32
  normalise: false
  normalise_rewards: false
  initial_std: 0.5
  trace: true
  rollout: 80
  gamma: 0.99
  gae_lambda: 0.8
  entropy_weight: 0.02
  value_weight: 1.0
  clip_rewards: true
  reward_scale: 1.0
  normalise_advantages: false
  reduction: mean
  feudal: {goal_size: 3, horizon: 10, embedding: 8, intrinsic_weight: 0.5, intrinsic_gamma: 0.85, manager_gamma: 0.99,
    manager_weight: 10.0, manager_rate: 1.0, manager_lambda: 0.97, manager_value_weight: 10.0, manager_memory: 32,
    game_weight: 0.0, standardise_intrinsic: true, distance_weight: 0.1, novelty_weight: 0.0, random_goals: 1.0,
    random_goal_steps: 20, random_goal_half_life: 300}
  grid_convolutions:
  - {channels: 16, kernel: 3, stride: 1, padding: 1, pool: 1}
  - {channels: 16, kernel: 3, stride: 1, padding: 1, pool: 1}
  impala: []
  curiosity: {variant: none, convolutions: null, features: null, hidden: 256, loss_weight: 10.0, forward_share: 0.2,
    detach_features: false, encoder_rate: 1.0, bonus_weight: null, standardise_bonus: false, game_reward: true,
    negative_reward: true}
  ppo: {epochs: 3, minibatches: 8, clip: 0.2, value_clip: 0.2, scale_rewards: true, separate_critic: false,
    feature_matching_weight: 0.002, critic_lambda: null, scale_gamma: null, normalise_over: batch, bootstrap_time_limits: true,
    random_preferences: 0.0}
  r2d2: {burn_in: 40, n_step: 5, head: 512, recurrent: true, target_every: 2500, priority_max_share: 0.9,
    epsilon: 0.4, epsilon_spread: 7.0, evaluation_envs: 1, evaluation_epsilon: 0.001}
  vtrace: {rho_clip: 1.0, trace_clip: 1.0}
  options: {}
  trains_as: null
  keypoints: false
  layer_norm: false
  initial_weights: orthogonal
  global_pool: false
optimizer: {name: soap, learning_rate: 0.002, half_rate_step: null, anneal: false, beta1: 0.9, beta2: 0.999,
  epsilon: 1.0e-07, max_gradient_norm: 50.0, refresh_every: 40}
server: {host: 127.0.0.1, rollouts_in_flight: null, gradients_per_update: null, max_gradient_age: 64}
learner: {batch: 16, max_wait: 0.005, precision: auto}
replay: {capacity: 200000, warm_up: 5000, ratio: 2.0, priority_exponent: 0.9, importance_exponent: 0.6}
holdout: {episodes: 0, start_level: 1000000, num_levels: 100000}
checkpoints: {every_seconds: 60.0, keep: 3}
device: auto
target_return: null
return_window: 100
clip_every_seconds: 600.0
