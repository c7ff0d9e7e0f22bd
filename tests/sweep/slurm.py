"""A real Slurm on loopback, from Debian's packages. They are unpacked into a cache folder, and nothing is installed."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

CACHE = Path.home() / ".cache/mfu-runner-tests/slurm"
PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge", "libmunge2")
CONF = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
# A requeued job waits until its credential has expired.
AuthInfo=socket={home}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
PluginDir={plugins}
PlugStackConfig={home}/plugstack.conf
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


def why_absent():
    return None if shutil.which("apt-get") and shutil.which("dpkg") else "it takes Slurm from Debian's packages"


def unpacked():
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not (CACHE / "root").exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _download_and_unpack(Path(scratch))
    return CACHE / "root"


def _download_and_unpack(scratch):
    """With lists of its own, apt needs no root."""
    for name in ("lists", "archives"):
        (scratch / name / "partial").mkdir(parents=True)
    options = [f"Dir::State::Lists={scratch}/lists", f"Dir::Cache={scratch}", "Debug::NoLocking=1"]
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
    subprocess.run([*apt, "update"], check=True, capture_output=True)
    wanted = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes", *PACKAGES]
    listed = subprocess.run([*apt, *wanted, "--print-uris"], check=True, capture_output=True, text=True).stdout
    names = [line.split()[1].partition("_")[0] for line in listed.splitlines()]
    subprocess.run([*apt, "download", *names], cwd=scratch, check=True, capture_output=True)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, scratch / "root"], check=True)
    (scratch / "root").rename(CACHE / "root")


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _wait_until(condition, log):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


@contextmanager
def cluster(cpus=2):
    """The variables under which Slurm's commands reach a cluster of one node."""
    root = unpacked()
    plugins = next(root.glob("usr/lib/*/slurm-wlm"))

    def program(name):
        return next(root.glob(f"usr/sbin/{name}*"))

    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as daemons:
        home, host = Path(name), socket.gethostname().partition(".")[0]
        conf = CONF.format(
            host=host, ports=_free_ports(), user=getpass.getuser(), home=home, plugins=plugins, cpus=cpus
        )
        (home / "slurm.conf").write_text(conf)
        (log := home / "log").touch()
        (home / "plugstack.conf").touch()
        variables = {
            "PATH": f"{root}/usr/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": str(home / "slurm.conf"),
        }

        def ask(*command):
            return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout

        def start(*command):
            output = daemons.enter_context(log.open("a"))
            daemon = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
            daemons.callback(lambda: (daemon.terminate(), daemon.wait()))

        ask(program("mungekey"), f"--keyfile={home}/munge.key")
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start(program("munged"), "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        _wait_until((home / "munge.socket").exists, log)
        start(program("slurmctld"), "-D", "-c")
        start(program("slurmd"), "-D", "-c", "-d", program("slurmstepd"))
        _wait_until(lambda: ask("sinfo", "--noheader", "--format=%T").strip() == "idle", log)
        try:
            yield variables
        finally:
            ask("scancel", "--signal=KILL", "--full", "--partition=all")
            ask("scancel", "--partition=all")
            _wait_until(lambda: not ask("squeue", "--noheader").strip(), log)
