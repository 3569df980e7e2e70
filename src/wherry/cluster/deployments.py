"""Replicas on Ray Serve.

Each is an application of its own, since the server has to name the one that holds a prompt's
cache, and Ray Serve's stable interface chooses among a deployment's replicas by itself.
"""

import asyncio
import logging
import re
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any

import msgspec
import ray
from ray import serve

from wherry.backends.devices import CPU
from wherry.cluster.blob_cache import BlobCache
from wherry.cluster.protocol import BEAT_SECONDS, SILENCE_SECONDS
from wherry.cluster.replica import Replica
from wherry.cluster.shares import Resources, most_on, share_out
from wherry.config import Config, EngineConfig, node_env
from wherry.errors import WherryError
from wherry.runner.protocol import SECONDS_TO_FINISH
from wherry.system import machine
from wherry.system.cores import cores
from wherry.system.logs import log_to_stderr
from wherry.version import VERSION

_log = logging.getLogger(__name__)
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class _Setup(msgspec.Struct):
    version: str
    server: str
    replicas: int
    share: Resources
    # The server's settings, which go before the node's own.
    env: dict[str, str]


class _Served:
    """The object that Ray runs on a node."""

    def __init__(self, setup_json: bytes, config: Config | None) -> None:
        """`config` is given on the server's own Ray, whose processes have another home."""
        setup = msgspec.json.decode(setup_json, type=_Setup)
        if setup.version != VERSION:
            raise WherryError(f"this node has wherry {VERSION}, and the server {setup.version}")
        config = config or Config.from_env(node_env(setup.env))
        here = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == here)
        config = replace(config, engine=_within_share(config.engine, node, setup))
        log_to_stderr(logging.INFO, config.engine.debug)
        blob_cache = BlobCache(config.engine.cache_folder / "replicas" / setup.server, config.store)
        self._replica = Replica(config, blob_cache, node["NodeManagerHostname"])
        self._name = serve.get_replica_context().app_name
        self._watching: asyncio.Task[None] | None = None
        # The server first waits for the other replicas.
        self._seconds_left = config.hosting.load_timeout + SILENCE_SECONDS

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


def _within_share(config: EngineConfig, node: dict[str, Any], setup: _Setup) -> EngineConfig:
    """Replicas on one node divide its cores and its memory, unless the settings say otherwise."""
    whole = _resources(node, config)
    threads = max(1, int(cores().physical * setup.share.cpus / whole.cpus))
    count = most_on(whole, setup.share, setup.replicas)
    memory = machine.available_memory() // count if count > 1 else None
    return replace(config, threads=config.threads or threads, memory=config.memory or memory)


def _resources(node: dict[str, Any], config: EngineConfig) -> Resources:
    gpus = 0 if config.backend == CPU else node["Resources"].get("GPU", 0)
    return Resources(node["Resources"].get("CPU", 0), gpus)


class _Application:
    def __init__(self, name: str, setup: _Setup, config: Config | None) -> None:
        self.name, self._setup, self._config = name, setup, config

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
        bound = deployment.bind(msgspec.json.encode(self._setup), self._config)
        target = serve.RunTarget(bound, self.name, None)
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
    def __init__(self, replicas: int | None, config: Config, is_own_ray: bool) -> None:
        nodes = [_resources(node, config.engine) for node in ray.nodes() if node["Alive"]]
        (count, share), port = share_out(nodes, replicas), config.server.address.port
        # A server that starts again takes over what it left.
        server = re.sub(r"[^\w-]", "-", f"wherry-{socket.gethostname()}-{port}")
        setup = _Setup(VERSION, server, count, share, config.replica_env)
        whole = config if is_own_ray else None
        self.remotes = [_Application(f"{server}-{n}", setup, whole) for n in range(count)]
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        _log.info("starting %d replicas, each with %g CPUs and %g GPUs", count, *share)
        try:
            for application in self.remotes:
                application.deploy()
            self._wait_until_running(config.hosting.load_timeout)
        except BaseException:
            self._delete()
            raise

    async def close(self, reachable: list[int]) -> None:
        closing = [asyncio.create_task(self.remotes[number].close()) for number in reachable]
        if closing:
            await asyncio.wait(closing, timeout=SECONDS_TO_FINISH)
        await asyncio.to_thread(self._delete)

    def _wait_until_running(self, timeout: float) -> None:
        deadline = time.perf_counter() + timeout
        while True:
            found = serve.status().applications
            late = [found[a.name] for a in self.remotes if found[a.name].status != "RUNNING"]
            if not late:
                return
            if failed := [state for state in late if state.status == "DEPLOY_FAILED"]:
                remedy = "install this version of wherry, with its cluster extra, on every node"
                raise WherryError(f"a replica failed to start ({_cause(failed[0])}); {remedy}")
            if time.perf_counter() > deadline:
                remedy = "see that nothing else holds Ray's CPUs, or raise WHERRY_LOAD_TIMEOUT"
                raise WherryError(f"a replica did not start in time ({_cause(late[0])}); {remedy}")
            time.sleep(0.2)

    def _delete(self) -> None:
        for application in self.remotes:
            serve.delete(application.name, _blocking=False)


def _cause(application: Any) -> str:
    messages = [deployment.message for deployment in application.deployments.values()]
    return str(" ".join(messages).strip().rpartition("\n")[2] or application.status.value)
