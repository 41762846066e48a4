#!/bin/bash
# A learner and its actors in tmux. From the repository's root: bash examples/tmux/launch.sh [ACTORS]
ACTORS=${1:-2}
PORT=5599
LR=0.03

tmux kill-session -t cartpole 2>/dev/null
tmux new-session -d -s cartpole -n learner
tmux send-keys -t cartpole "python3 examples/tmux/learner.py --port $PORT --lr $LR --logdir runs/$(date +%F-%H%M%S)" Enter
sleep 2
for ((i = 0; i < ACTORS; i++)); do
  tmux new-window -t cartpole -n "actor$i"
  tmux send-keys -t cartpole "python3 examples/tmux/actor.py --port $PORT --seed $i" Enter
done
tmux attach -t cartpole
