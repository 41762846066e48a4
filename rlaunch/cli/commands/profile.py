from rlaunch.cli.commands.doctor import profile as profile
