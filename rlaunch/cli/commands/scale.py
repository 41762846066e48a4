from rlaunch.cli.commands.processes import scale

__all__ = ["scale"]
