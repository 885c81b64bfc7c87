import os
import shutil
import textwrap

import pytest

from clusters.base import Cluster
from clusters.slurm import SlurmCluster, start_slurm
from support import REPOSITORY, require, wait_for


class SshCluster(Cluster):
    """Each host has its own sshd, name, home and addresses, and sees neither Hostler's source nor `hidden`."""

    options = sweep_options = ("--hosts", "h1,h2")
    key_exchange = "curve25519-sha256"  # Much quicker than the default.

    def __init__(self, hidden, count=2):
        require("ssh", "sshd", "nft")
        super().__init__()
        self.hosts = [f"h{number}" for number in range(1, count + 1)]
        self.servers = {}
        self._hidden = [hidden, REPOSITORY / "src"]

    def address(self, host):
        return f"10.77.0.{int(host[1:]) + 1}"

    def start(self):
        os.makedirs("/run/sshd", exist_ok=True)
        for key in ("host_key", "user_key"):
            self.run("home", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        self._ip("home", "link add net0 type bridge", "addr add 10.77.0.1/24 dev net0", "link set net0 up")
        for host in self.hosts:
            self._add_host(host)
            self.start_host(host)
        self._write_client()

    def start_host(self, host):
        covers = "".join(f"{command} && " for command in self.mounts())
        covers += f"mount --bind {self.folder / host}/hosts /etc/hosts && "
        script = f"hostname {host} && {covers}exec /usr/sbin/sshd -D -e -f {self.folder / host}/sshd_config"
        self.servers[host] = self.serve(host, "unshare", "--mount", "--uts", "sh", "-c", script)
        wait_for(lambda: ":2222" in self.run(host, "ss", "-Hltn"))

    def mounts(self):
        """Return the commands that set up what a host sees."""
        return [f"mount -t tmpfs none {path}" for path in self._hidden]

    def variables_on(self, host):
        """Return what a login on a host gets."""
        home = self.folder / host
        return {"HOME": home, "TMPDIR": home / "tmp", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}

    def attach(self, project):
        super().attach(project)
        project.env["PATH"] = f"{self.folder / 'bin'}:{project.env['PATH']}"

    def log(self):
        """Return what all servers have written."""
        return "".join(path.read_text() for path in self.folder.glob("server-*.log"))

    def scratch_left(self):
        return [path for host in self.hosts for path in (self.folder / host / "tmp").glob("hostler-*")]

    def cut_off(self, host):
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }};" for hook in ("input", "output")
        )
        self.run(host, "nft", f"table inet cut {{ {' '.join(chains)} }}")

    def reconnect(self, host):
        self.run(host, "nft", "flush ruleset")

    def _ip(self, name, *commands):
        for command in commands:
            self.run(name, "ip", *command.split())

    def _add_host(self, host):
        self.add_namespace(host)
        self._ip("home", f"link add {host} type veth peer name eth0 netns {self.namespace(host)}")
        self._ip("home", f"link set {host} master net0 up")
        # A bridge with the same address on every host, as Docker leaves it, comes with it.
        self._ip(host, "link add docker0 type bridge", "addr add 172.17.0.1/16 dev docker0", "link set docker0 up")
        self._ip(host, f"addr add {self.address(host)}/24 dev eth0", "link set eth0 up")
        home = self.folder / host
        (home / "tmp").mkdir(parents=True)
        (home / ".bashrc").write_text("echo 'Welcome! <hostler'; echo 'a warning' >&2\n")
        (home / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {host}\n")  # As Debian has it.
        (home / "banner").write_text("Authorised use only\n")
        (home / "sshd_config").write_text(
            textwrap.dedent(f"""
                Port 22
                Port 2222
                HostKey {self.folder}/host_key
                AuthorizedKeysFile {self.folder}/user_key.pub
                StrictModes no
                UsePAM no
                PidFile none
                Banner {home}/banner
                AcceptEnv TEST_PROJECT_MARK CUDA_VISIBLE_DEVICES
                SetEnv {" ".join(f"{name}={value}" for name, value in self.variables_on(host).items())}
            """)
        )

    def _write_client(self):
        """OpenSSH finds a user's config by the password file, so a test's own is named in a wrapper."""
        (self.folder / "known_hosts").write_text(f"cluster {(self.folder / 'host_key.pub').read_text()}")
        own = "".join(f"Host {host}\n HostName {self.address(host)}\n" for host in self.hosts)
        (self.folder / "ssh_config").write_text(
            own
            + textwrap.dedent(f"""
                Host box
                 HostName {self.address("h1")}
                Host stranger
                 HostName {self.address("h1")}
                 HostKeyAlias unknown
                Host locked
                 HostName {self.address("h1")}
                 PubkeyAuthentication no
                Host closed
                 HostName {self.address("h1")}
                 Port 23
                Host behind
                 HostName {self.address("h2")}
                 ProxyJump h1
                Host behind-locked
                 HostName {self.address("h2")}
                 ProxyJump locked
                 ControlMaster auto
                 ControlPath {self.folder}/master-%n
                 ControlPersist 60
                Host shared-behind
                 HostName {self.address("h2")}
                 ProxyJump shared
                Host shared
                 HostName {self.address("h1")}
                Host shared*
                 ControlMaster auto
                 ControlPath {self.folder}/master-%n
                Host *
                 IdentityFile {self.folder}/user_key
                 IdentityAgent none
                 HostKeyAlias cluster
                 UserKnownHostsFile {self.folder}/known_hosts
                 {f"KexAlgorithms {self.key_exchange}" if self.key_exchange else ""}
                 SendEnv TEST_PROJECT_MARK CUDA_VISIBLE_DEVICES
            """)
        )
        (self.folder / "bin").mkdir()
        (self.folder / "bin/ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.folder}/ssh_config "$@"\n'
        )
        (self.folder / "bin/ssh").chmod(0o755)


class ViaCluster(SshCluster):
    """The launcher runs on the first host, which reaches the others by ssh too."""

    options = sweep_options = ("--via", "h1", "--hosts", "h1,h2")

    def variables_on(self, host):
        return super().variables_on(host) | {"PATH": f"{self.folder / 'bin'}:{os.defpath}"}

    def mounts(self):
        return [*super().mounts(), "{ [ $(hostname) = h1 ] || mount -t tmpfs none " + f"{self.folder / 'h1'}; }}"]


class LoginNodeCluster(ViaCluster):
    """The first host is a Slurm cluster's login node, and its compute nodes too."""

    options = ("--via", "h1", *SlurmCluster.options)
    sweep_options = ("--via", "h1", *SlurmCluster.sweep_options)
    is_queued = True

    def __init__(self, hidden):
        super().__init__(hidden, count=1)
        require("slurmctld", "slurmd", "sbatch")

    def variables_on(self, host):
        return super().variables_on(host) | {"SLURM_CONF": self.folder / "slurm.conf"}

    def start(self):
        super().start()
        self.variables = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        start_slurm(self, "h1", ["nsenter", "--mount", "--uts", f"--target={self.servers['h1'].pid}"], "h1")
        self.variables = {}  # The laptop knows no Slurm.


class MpiCluster(SshCluster):
    """OpenMPI reaches the same hosts by ssh."""

    options = sweep_options = ("--on", "mpi", "--hosts", "h1,h2")

    def __init__(self, hidden, count=2):
        require("mpirun")
        super().__init__(hidden, count)
        self.variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    def start(self):
        super().start()
        for host in self.hosts:  # `mpirun` would show it.
            (self.folder / host / ".bashrc").unlink()


class MpichCluster(MpiCluster):
    """The same with MPICH, whose `mpirun` is Hydra."""

    programs = REPOSITORY / ".venv-mpich/bin"

    def __init__(self, hidden, count=2):
        if not (self.programs / "mpirun").exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the MPICH that .ci/mpich installs")
        super().__init__(hidden, count)
        # Hydra does not look for ssh on the PATH, and the hosts cannot resolve this machine's name.
        self.variables = {"HYDRA_LAUNCHER_EXEC": str(self.folder / "bin/ssh"), "HYDRA_IFACE": "net0"}

    def attach(self, project):
        super().attach(project)
        project.env["PATH"] = f"{self.programs.resolve()}:{project.env['PATH']}"
