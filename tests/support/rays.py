"""Real Ray nodes on loopback, and servers that use them."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.server import WHERRY, Server, loopback_only

ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A cluster that ray.init did not start reports even that it has opted out.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextmanager
def ray_environment():
    """In it, Python can reach no other host, and an attempt fails the test."""
    # Ray's sockets lie there, and their paths have to be short.
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as folder:
        refused = Path(folder) / "refused"
        yield {"RAY_TMPDIR": folder, **loopback_only(Path(folder))}
        assert not refused.exists(), refused.read_text()


@contextmanager
def server_on_own_ray(folder, **env):
    with ray_environment() as ray_env:
        flags = ("--ray", "--replicas", "2")
        with Server(folder, WHERRY, flags, **ray_env, **env) as server:
            yield server


def keep_from_metadata(home):
    """Without this file in its home, a head asks the clouds' metadata services where it is."""
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")


class Nodes:
    """A Ray cluster whose nodes each have a home, a store and a cache, as on other machines."""

    def __init__(self, env):
        self._starter = psutil.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ray_nodes.py")],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add(self, home):
        """Gives the node's main process."""
        keep_from_metadata(home)
        print(home, file=self._starter.stdin, flush=True)
        self.address, pid = self._starter.stdout.readline().split()
        return psutil.Process(int(pid))

    def close(self):
        kill_tree(self._starter)
        self._starter.communicate()


def kill_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
