"""A throw-away Slurm of two nodes on this machine, in a network namespace that holds only loopback."""

import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import eventually

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MpiDefault=none
TaskProlog={folder}/prolog
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=8 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=8 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
"""


def why_no_namespaces(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        return f"needs {', '.join(missing)} (.ci/run installs them)"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root and the right to make a network namespace"
    return None


class Namespace:
    """A network of its own, which lives as long as one sleeping process."""

    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "3600"])
        eventually(lambda: psutil.Process(self._holder.pid).name() == "sleep")
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)

    def close(self):
        self._holder.kill()
        self._holder.wait()


class Cluster:
    def __init__(self):
        self.folder, self.network = Path(tempfile.mkdtemp(prefix="rl-slurm-")), Namespace()
        self.network.ip("address add 127.0.0.2/8 dev lo")  # or getaddrinfo finds no configured address
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._daemons = []

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=socket.gethostname().split(".")[0]))
        (folder / "prolog").write_text('#!/bin/sh\necho "export NODE_SCRATCH=/scratch/$SLURMD_NODENAME"\n')
        (folder / "prolog").chmod(0o755)
        for index in range(2):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3 + 2 * index))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "m.pid", "seed-file": "m.seed"}
        self._spawn("munged", "--foreground", "--force", *(f"--{key}={folder / name}" for key, name in files.items()))
        eventually((folder / "munge.socket").exists)
        self._spawn("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            self._spawn("slurmd", "-D", "-N", node)
        self.until_idle()

    def _spawn(self, *argv):
        with (self.folder / "daemons.log").open("ab") as log:
            command = [*self.network.enter, *argv]
            self._daemons.append(subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log))

    def run(self, *argv):
        command = [*self.network.enter, *argv]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, cwd=self.folder)
        print(done.stderr, end="", file=sys.stderr)
        return done.stdout.strip()

    def until_idle(self):
        eventually(lambda: self.run("sinfo", "-h", "-N", "-p", "main", "-o", "%T").split() == ["idle", "idle"])

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
        psutil.wait_procs([psutil.Process(daemon.pid) for daemon in self._daemons], 10)
        self.network.close()
        shutil.rmtree(self.folder)
