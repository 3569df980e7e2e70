"""Replicas on Ray Serve.

Each is an application of its own, since the server has to name the one that holds a prompt's
cache, and Ray Serve's stable interface chooses among a deployment's replicas by itself.
"""

import asyncio
import logging
import os
import re
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec
import ray
from ray import serve

from wherry import settings
from wherry.cluster.blob_cache import BlobCache
from wherry.cluster.protocol import BEAT_SECONDS, SILENCE_SECONDS
from wherry.cluster.replica import Replica
from wherry.cluster.shares import Resources, most_on, share_out
from wherry.errors import WherryError
from wherry.runner.protocol import SECONDS_TO_FINISH
from wherry.system import machine
from wherry.system.logs import log_to_stderr
from wherry.version import VERSION

_log = logging.getLogger(__name__)
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class _Setup(msgspec.Struct):
    version: str
    server: str
    replicas: int
    share: Resources
    environment: dict[str, str]


class _Served:
    """What Ray runs on a node."""

    def __init__(self, setup_json: bytes) -> None:
        setup = msgspec.json.decode(setup_json, type=_Setup)
        if setup.version != VERSION:
            raise WherryError(f"this node has wherry {VERSION}, and the server {setup.version}")
        os.environ.update(setup.environment)
        here = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == here)
        _keep_to_share(_resources(node), setup)
        settings.check()
        log_to_stderr(logging.INFO)
        blob_cache = BlobCache(settings.cache_folder() / "replicas" / setup.server)
        self._replica = Replica(blob_cache, node["NodeManagerHostname"])
        self._name = serve.get_replica_context().app_name
        self._watching: asyncio.Task[None] | None = None
        # The server first waits for the other replicas.
        self._seconds_left = settings.load_timeout() + SILENCE_SECONDS

    async def responses(self, token: str) -> AsyncIterator[bytes]:
        async for batch in self._replica.responses(token):
            yield batch

    async def handle(self, token: str, commands: bytes) -> None:
        self._seconds_left = SILENCE_SECONDS
        self._replica.handle(token, commands)

    async def check_health(self) -> None:
        """The one method that is sure to be called, and on the event loop."""
        self._watching = self._watching or asyncio.create_task(self._end_once_forsaken())

    async def receive(self, digest: str, offset: int, piece: bytes) -> str:
        return await self._replica.receive(digest, offset, piece)

    async def close(self) -> None:
        await self._replica.close()

    async def _end_once_forsaken(self) -> None:
        """An application outlives the program that made it, so a killed server would leave it."""
        while self._seconds_left > 0:
            await asyncio.sleep(BEAT_SECONDS)
            self._seconds_left -= BEAT_SECONDS
        await self._replica.close()
        await asyncio.to_thread(serve.delete, self._name, _blocking=False)


def _keep_to_share(node: Resources, setup: _Setup) -> None:
    if not settings.threads():
        cores = machine.usable_cores() * setup.share.cpus / node.cpus
        os.environ["WHERRY_THREADS"] = str(max(1, int(cores)))
    if (count := most_on(node, setup.share, setup.replicas)) > 1 and not settings.memory_limit():
        os.environ["WHERRY_MEMORY"] = str(machine.available_memory() // count)


def _resources(node: dict[str, Any]) -> Resources:
    gpus = 0 if settings.backend() == "cpu" else node["Resources"].get("GPU", 0)
    return Resources(node["Resources"].get("CPU", 0), gpus)


class _Application:
    def __init__(self, name: str, setup: _Setup) -> None:
        self.name, self._setup = name, setup

    def deploy(self) -> None:
        share = self._setup.share
        deployment = serve.deployment(
            name="replica",
            ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
            # Calls are not requests: they carry all requests, and pieces of weights.
            max_ongoing_requests=1000,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=1,
            logging_config=_QUIET,
        )(_Served)
        target = serve.RunTarget(deployment.bind(msgspec.json.encode(self._setup)), self.name, None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    async def responses(self, token: str) -> AsyncGenerator[bytes, None]:
        # A replica that has lost the server for long enough takes itself down.
        if self.name not in (await asyncio.to_thread(serve.status)).applications:
            await asyncio.to_thread(self.deploy)
        batches: Any = self._handle.options(stream=True).responses.remote(token)
        try:
            async for batch in batches:
                yield batch
        finally:
            batches.cancel()

    async def handle(self, token: str, commands: bytes) -> None:
        await self._handle.handle.remote(token, commands)

    async def receive(self, digest: str, offset: int, piece: bytes) -> str:
        return str(await self._handle.receive.remote(digest, offset, piece))

    async def close(self) -> None:
        await self._handle.close.remote()


class Deployments:
    def __init__(self, replicas: int | None, environment: dict[str, str]) -> None:
        count, share = share_out([_resources(n) for n in ray.nodes() if n["Alive"]], replicas)
        # A server that starts again takes over what it left.
        server = re.sub(r"[^\w-]", "-", f"wherry-{socket.gethostname()}-{settings.address().port}")
        setup = _Setup(VERSION, server, count, share, settings.for_replicas() | environment)
        self.remotes = [_Application(f"{server}-{number}", setup) for number in range(count)]
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        _log.info("starting %d replicas, each with %g CPUs and %g GPUs", count, *share)
        try:
            for application in self.remotes:
                application.deploy()
            self._wait_until_running()
        except BaseException:
            self._delete()
            raise

    async def close(self, reachable: list[int]) -> None:
        closing = [asyncio.create_task(self.remotes[number].close()) for number in reachable]
        if closing:
            await asyncio.wait(closing, timeout=SECONDS_TO_FINISH)
        await asyncio.to_thread(self._delete)

    def _wait_until_running(self) -> None:
        deadline = time.monotonic() + settings.load_timeout()
        while True:
            found = serve.status().applications
            late = [found[a.name] for a in self.remotes if found[a.name].status != "RUNNING"]
            if not late:
                return
            if failed := [state for state in late if state.status == "DEPLOY_FAILED"]:
                remedy = "install this version of wherry, with its cluster extra, on every node"
                raise WherryError(f"a replica failed to start ({_cause(failed[0])}); {remedy}")
            if time.monotonic() > deadline:
                remedy = "see that nothing else holds Ray's CPUs, or raise WHERRY_LOAD_TIMEOUT"
                raise WherryError(f"a replica did not start in time ({_cause(late[0])}); {remedy}")
            time.sleep(0.2)

    def _delete(self) -> None:
        for application in self.remotes:
            serve.delete(application.name, _blocking=False)


def _cause(application: Any) -> str:
    messages = [deployment.message for deployment in application.deployments.values()]
    return str(" ".join(messages).strip().rpartition("\n")[2] or application.status.value)
