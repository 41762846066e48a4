"""The loop of R2D2 and V-trace: actors only play, and one learner chooses their actions and learns."""
