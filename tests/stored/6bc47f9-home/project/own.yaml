tensorboard: false
vars: {gain: 1}
environ: {GREETING: hello}
metrics: {tag: score}
processes:
  trainer: {command: "python train.py {run_dir} {vars.gain}"}
