"""The nodes of a job, and which processes run on which."""

import re
import socket
from contextlib import suppress

from rlaunch.runs.jobs import slurm
from rlaunch.runs.records import Member, Node


def node_names(job_id: str) -> list[str]:
    """Those that the job still has."""
    return slurm("scontrol", "show", "hostnames", slurm("squeue", "-h", "-j", job_id, "-o", "%N")).split()


def core_count(job_id: str) -> int:
    return int(slurm("squeue", "-h", "-j", job_id, "-o", "%C"))


def nodes_of(job_id: str, first: str | None = None) -> list[Node]:
    """A node's name need not resolve, so its address comes from Slurm."""
    names = sorted(node_names(job_id), key=lambda name: name != first)
    described = slurm("scontrol", "-o", "show", "node", ",".join(names))
    addresses = dict(re.findall(r"(?m)^NodeName=(\S+) .*?\bNodeAddr=(\S+)", described))
    for name, address in addresses.items():
        with suppress(OSError):
            addresses[name] = _reachable(address)
    return [Node(name, addresses[name]) for name in names]


def _reachable(address: str) -> str:
    """Debian maps a machine's own name to 127.0.1.1, which is of no use to the other nodes."""
    resolved = socket.gethostbyname(address)
    return address if resolved.startswith("127.") else resolved


def node_of(member: Member, position: int, nodes: list[Node], lost: list[str]) -> str:
    """A lost node's processes are dealt out to the others by their `position` in the run."""
    planned = nodes[member.node % len(nodes)].name
    left = [node.name for node in nodes if node.name not in lost]
    return left[position % len(left)] if planned in lost else planned
