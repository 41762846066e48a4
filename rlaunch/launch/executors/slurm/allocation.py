"""The nodes of a job, and which processes run on which."""

import re

from rlaunch.common.errors import RunError
from rlaunch.machine.network import address_towards
from rlaunch.runs import jobs
from rlaunch.runs.records import Job, Member, Node


def _field(job: Job, wanted: str) -> str:
    if not (value := jobs.field(job, wanted)):
        raise RunError(f"Slurm lists no nodes for job {job.id}. If its allocation has ended, unset SLURM_JOB_ID")
    return value


def node_names(job: Job) -> list[str]:
    """Those that the job still has."""
    return jobs.command_for(job, "scontrol", "show", "hostnames", _field(job, "%N")).split()


def core_count(job: Job) -> int:
    return int(_field(job, "%C"))


def nodes_of(job: Job, own: str | None = None) -> list[Node]:
    """The caller's `own` node comes first. A node's name need not resolve, so its address comes from Slurm."""
    names = sorted(node_names(job), key=lambda name: name != own)
    described = jobs.command_for(job, "scontrol", "-o", "show", "node", ",".join(names))
    addresses = dict(re.findall(r"(?m)^NodeName=(\S+) .*?\bNodeAddr=(\S+)", described))
    if own and len(names) > 1:
        try:
            addresses[own] = address_towards(addresses[names[1]])
        except OSError as error:
            raise RunError(f"{own} finds no way to {addresses[names[1]]}: {error}. Check its NodeAddr") from None
    return [Node(name, addresses[name]) for name in names]


def node_of(member: Member, position: int, nodes: list[Node], lost: list[str]) -> str:
    """A lost node's processes are dealt out to the others by their `position` in the run."""
    planned = nodes[member.node % len(nodes)].name
    left = [node.name for node in nodes if node.name not in lost]
    return left[position % len(left)] if planned in lost else planned
