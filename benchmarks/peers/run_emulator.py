"""The limit: the bare emulator playing Pong at random, with frame skip 4 and no picture fetched."""

import os
import random

from ale_py import ALEInterface

ale = ALEInterface()
ale.setInt("frame_skip", 4)
ale.setFloat("repeat_action_probability", 0)
ale.loadROM(os.environ["PONG_ROM"])
buttons = [button.value for button in ale.getMinimalActionSet()]
with open(os.path.join(os.environ["PEER_FOLDER"], "steps"), "ab", buffering=0) as steps:
    while True:
        for button in random.choices(buttons, k=100):
            ale.act(button)
            if ale.game_over():
                ale.reset_game()
        steps.write(b"." * 100)
