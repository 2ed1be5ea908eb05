"""Three hosts in network namespaces, and a Slurm cluster on them. Both need root."""

import json
import os
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

from hpcdl.mpi.launcher import mpi_vendor, mpiexec_command
from tests.support import run, succeeded, user_environment

# Stands in for ssh. Each host has its own name, interfaces and shared memory.
REMOTE_SHELL = """#!/bin/sh
while case $1 in -*) ;; *) false ;; esac; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts --ipc sh -c "hostname $host
mount --bind {folder}/hosts /etc/hosts
mount -t tmpfs none /dev/shm
$*"
"""

SLURM_CONF = """
ClusterName=testbed
SlurmctldHost={first}
SlurmUser=root
AuthInfo=socket={folder}/munge/socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=10
MailProg=/bin/true
GresTypes=gpu
NodeName={names} Sockets=1 CoresPerSocket=16 ThreadsPerCore=2 RealMemory=4000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True, timeout=60)


class Hosts:
    def __init__(self, folder):
        self.folder, self.shell = folder, folder / "remote-shell"
        self.switch, *self.names = (f"hpcdl{os.getpid()}n{number}" for number in range(4))
        self.environment = user_environment()

    def connect(self):
        ip(f"netns add {self.switch}")
        ip(f"-n {self.switch} link add bridge0 up type bridge")
        table = ["127.0.0.1 localhost\n"]
        for number, name in enumerate(self.names, 1):
            ip(f"netns add {name}")
            ip(f"-n {name} link add eth0 type veth peer name port{number} netns {self.switch}")
            ip(f"-n {self.switch} link set port{number} master bridge0 up")
            ip(f"-n {name} address add 10.77.0.{number}/24 dev eth0")
            for device in "lo", "eth0":
                ip(f"-n {name} link set {device} up")
            table.append(f"10.77.0.{number} {name}\n")
        (self.folder / "hosts").write_text("".join(table))
        self.shell.write_text(REMOTE_SHELL.format(folder=self.folder))
        self.shell.chmod(0o755)

    def remove(self):
        for name in *self.names, self.switch:
            with suppress(subprocess.CalledProcessError):
                for pid in ip(f"netns pids {name}").split():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                ip(f"netns delete {name}")

    def run(self, *command, on=0, **options):
        line = "exec " + shlex.join(map(str, command))
        return run([self.shell, self.names[on], line], env=self.environment, **options)

    def mpiexec(self, ranks, hosts=3):
        """Deals the ranks round the hosts."""
        names = ",".join(self.names[:hosts])
        if mpi_vendor() == "MPICH":
            remote = ["-launcher", "ssh", "-launcher-exec", self.shell, "-hosts", names]
        else:
            remote = ["--prtemca", "plm_ssh_agent", self.shell, "-H", names, "--map-by", "node"]
            remote += ["--prtemca", "plm_ssh_no_tree_spawn", "1", "-x", "MPI4PY_LIBMPI"]
        return [*mpiexec_command(ranks), *remote]

    def limit_links(self, gigabits):
        """At both ends, as a limit holds only for what an interface sends."""
        limit = f"root tbf rate {gigabits}gbit burst 256kb latency 50ms"
        for number, name in enumerate(self.names, 1):
            for host, device in (name, "eth0"), (self.switch, f"port{number}"):
                command = f"tc -n {host} qdisc replace dev {device} {limit}"
                subprocess.run(command.split(), check=True, timeout=60)

    def bytes_received(self):
        links = (json.loads(ip(f"-n {name} -s -j link show eth0"))[0] for name in self.names)
        return [link["stats64"]["rx"]["bytes"] for link in links]

    def start_slurm(self):
        folder = self.folder
        for name in "state", "munge", *self.names:
            (folder / name).mkdir()
        settings = {"folder": folder, "first": self.names[0], "names": ",".join(self.names)}
        (folder / "slurm.conf").write_text(SLURM_CONF.format(**settings))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # /sys is mounted anew
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        succeeded(self.run("mungekey", "--create", f"--keyfile={folder}/munge/key-file"))
        files = "key-file", "socket", "pid-file", "log-file", "seed-file"
        succeeded(self.run("munged", "--force", *(f"--{n}={folder}/munge/{n}" for n in files)))
        succeeded(self.run("slurmctld", "-c"))
        for index in range(len(self.names)):
            succeeded(self.run("slurmd", on=index))


@contextmanager
def three_hosts(folder):
    hosts = Hosts(folder)
    try:
        hosts.connect()
        yield hosts
    finally:
        hosts.remove()
