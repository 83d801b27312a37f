"""Starts a real Slurm cluster on one machine.

It needs Debian's slurmctld, slurmd, slurm-client and munge.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_IS_ISOLATED = "_SLURM_CLUSTER_IS_ISOLATED"
_CONFIGURATION = """
ClusterName=archfit
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def isolate() -> None:
    """Re-executes this program in namespaces with only a loopback network, which end with it."""
    if _IS_ISOLATED not in os.environ:
        if os.geteuid():
            sys.exit("Slurm's daemons need root")
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        os.execvpe(
            "unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, _IS_ISOLATED: "1"}
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # else process 1 ignores it
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # glibc resolves no IPv4 name on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)


@contextlib.contextmanager
def slurm_cluster(folder: Path, nodes: int, cores: int) -> Iterator[None]:
    """Runs the cluster's daemons. Inside the context, `srun` submits to them."""
    names, key = [f"node{number}" for number in range(nodes)], folder / "munge.key"
    lines = (
        f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs={cores}\n"
        for port, name in enumerate(names, 17001)
    )
    (folder / "state").mkdir(parents=True)
    (folder / "slurm.conf").write_text("".join(lines) + _CONFIGURATION.format(folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command: str) -> None:
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        def wait_for(words: str, *command: str) -> None:
            deadline = time.monotonic() + 60
            while words not in subprocess.run(command, capture_output=True, text=True).stdout:
                if time.monotonic() > deadline:
                    sys.exit(f"the cluster did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.2)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for("MUNGE:", "munge", "--no-input", f"--socket={folder}/munge.socket")
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        wait_for(f"{nodes} idle\n", "sinfo", "--noheader", "--format=%D %t")
        yield
