version: 1
description: The best trial of search, with vars.gain=3.19525.
workers: null
steps: null
seed: null
python: null
cwd: null
environ: {GREETING: hello}
send_environ: []
gpus: null
cpus: null
memory: null
threads: null
ports: {}
tensorboard: null
tensorboard_host: 127.0.0.1
htop: null
layout: panes
pdb: false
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
processes:
  trainer:
    command: python train.py {run_dir} {vars.gain}
    count: null
    gpus: null
    cwd: null
    environ: {}
    after: []
    ready: null
    restart: never
    main: false
    optional: false
    independent: false
    stall_timeout: null
    stop_signal: null
vars: {gain: '3.19525'}
metrics: {tag: score, pattern: null, window: null, stall_timeout: 600.0}
env: null
