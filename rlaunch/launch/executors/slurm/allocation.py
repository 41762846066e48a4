"""The nodes of a job, and which processes run on which."""

import re

from rlaunch.common.errors import RunError
from rlaunch.machine.network import address_towards
from rlaunch.runs.jobs import slurm
from rlaunch.runs.records import Member, Node


def node_names(job_id: str) -> list[str]:
    """Those that the job still has."""
    return slurm("scontrol", "show", "hostnames", slurm("squeue", "-h", "-j", job_id, "-o", "%N")).split()


def core_count(job_id: str) -> int:
    return int(slurm("squeue", "-h", "-j", job_id, "-o", "%C"))


def nodes_of(job_id: str, own: str | None = None) -> list[Node]:
    """The caller's `own` node comes first. A node's name need not resolve, so its address comes from Slurm."""
    names = sorted(node_names(job_id), key=lambda name: name != own)
    described = slurm("scontrol", "-o", "show", "node", ",".join(names))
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
