from rlaunch.play.evaluate import main as main
