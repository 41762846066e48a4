from rlaunch.cli.commands.play import export as export
