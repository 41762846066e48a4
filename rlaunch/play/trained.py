from rlaunch.play.policy import PlayOptions as PlayOptions
from rlaunch.play.policy import Trained as Trained
