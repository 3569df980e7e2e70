"""Two hosts joined by a cable, in namespaces with no way out. `make network` makes the first."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support.rays import ON_LOOPBACK, keep_from_metadata, ray_environment
from support.server import WHERRY, Server

ADDRESSES = {"near": "192.0.2.1", "far": "192.0.2.2"}
_OWN = ("--uts", "--mount", "--pid")


class Host:
    """It has its own name, processes, home and store. The test shares the network of `near`."""

    def __init__(self, name, folder, env):
        self.name, self.address, self.home = name, ADDRESSES[name], folder / name
        keep_from_metadata(self.home)
        self.env = env | ON_LOOPBACK
        self.env |= {
            "HOME": str(self.home),
            "WHERRY_CACHE": str(self.home / "cache"),
            "HOST_ADDRESS": self.address,
            "OWN_HOSTS": " ".join([*ADDRESSES, *ADDRESSES.values(), "0.0.0.0"]),
        }
        own = (*_OWN, "--net") if name == "far" else _OWN
        self._holder = psutil.Popen(
            ["unshare", *own, "--kill-child", "--mount-proc", "bash", "-c", "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        (self.init,) = self._holder.children()
        self._enter = ["nsenter", "--target", str(self.init.pid), *own]
        self.run("hostname", name)
        for file in ("hosts", "nsswitch.conf"):
            self.run("mount", "--bind", folder / file, f"/etc/{file}")

    def runs(self, name):
        with suppress(psutil.NoSuchProcess):
            return any(process.name() == name for process in self.init.children(recursive=True))
        return self.runs(name)

    def run(self, *command):
        with (self.home / "log").open("a") as log:
            done = subprocess.run(
                [*self._enter, *command], env=os.environ | self.env, stdout=log, stderr=log
            )
        assert not done.returncode, (self.home / "log").read_text()

    def ray_start(self, *flags):
        self.run(sys.executable, "-P", Path(__file__).with_name("ray_start.py"), "start", *flags)

    def serve(self, *flags):
        return Server(self.home / "server", [*self._enter, *WHERRY], flags, **self.env)

    def plug(self, is_in):
        self.run("ip", "link", "set", "dev", self.name, "up" if is_in else "down")

    def slow_to(self, rate):
        bucket = ("tbf", "rate", rate, "burst", "64k", "latency", "200ms")
        self.run("tc", "qdisc", "add", "dev", self.name, "root", *bucket)

    def close(self):
        self._holder.communicate()


@contextmanager
def two_hosts(folder):
    assert socket.if_nameindex() == [(1, "lo")], "run these tests with `make network`"
    names = (f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    with ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder, stack.enter_context(ray_environment())))
            stack.callback(hosts[-1].close)
        near, far = hosts
        cable = f"ip link add near type veth peer name far netns {far.init.pid}"
        subprocess.run(cable.split(), check=True)
        stack.callback(near.run, "ip", "link", "delete", "near")
        for host in hosts:
            host.run("ip", "link", "set", "lo", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", host.name)
            host.plug(True)
        yield near, far
