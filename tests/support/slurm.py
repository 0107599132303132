"""A real Slurm of two nodes, n1 and n2, on this host's loopback. It needs root."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.waiting import free_port, wait_for

NODES = ("n1", "n2")
CONFIGURATION = """\
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=60 PriorityTier=1 GraceTime=120 State=UP
PartitionName=urgent Nodes=n1,n2 MaxTime=60 PriorityTier=2 PreemptMode=off State=UP
"""


class Slurm:
    def __init__(self, folder):
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}

    def call(self, *command, **options):
        done = subprocess.run(
            list(map(str, command)),
            env={**os.environ, **self.environment},
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        """One of `squeue --Format`'s fields, of a job that may have ended."""
        return self.call("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={name}:200")

    def clear(self):
        self.call("scancel", "--user=root")
        wait_for(lambda: not self.call("squeue", "-h"), "Slurm's queue to empty", interval=0.5)


@contextmanager
def running_slurm():
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path must be short, and munge wants to be seen by all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (folder / name).mkdir()
        ports = [free_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=ports))
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        slurm = Slurm(folder)

        def start(program, *arguments):
            path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
            assert path, f"{program} is not installed; .ci/run shows what to install"
            log = stack.enter_context(open(folder / f"{program}.log", "ab"))
            environment = {**os.environ, **slurm.environment}
            process = subprocess.Popen([path, *arguments], env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_for((folder / "munge.sock").exists, "munge")
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "-h", "-N", "--partition=main", "--states=idle", "-o", "%N"]
        wait_for(lambda: slurm.call(*idle).split() == list(NODES), "two idle nodes", interval=0.5)
        stack.callback(slurm.clear)
        yield slurm
