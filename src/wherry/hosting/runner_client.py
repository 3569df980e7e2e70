"""The server's end of a runner process."""

import asyncio
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from wherry.backends.devices import DeviceInfo
from wherry.engine.status import Status
from wherry.errors import WherryError
from wherry.protocol.cache_budget import CacheGrant, CacheReport
from wherry.protocol.messages import Delta, Event, Failed, Job, is_last
from wherry.runner.protocol import (
    HEADER_BYTES,
    LOAD_ID,
    SECONDS_TO_FINISH,
    SECONDS_TO_RETIRE,
    Allow,
    Cancel,
    Command,
    Load,
    Loaded,
    Report,
    Retire,
    Submit,
    decode_responses,
    frame,
)
from wherry.system.platforms import PLATFORM

# NumPy's own threads would only compete with ours, and take time to start.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_REPORT_SECONDS = 2
# Exit statuses: at its input's end, by a kill on Windows, and by SIGKILL, SIGTERM or SIGHUP.
_ENDED_FROM_OUTSIDE = 0, 1, -9, -15, -1
# Checks are counted, not timed, so that a machine that was asleep does not look stalled.
_CHECKS_TO_STALL = 4
_log = logging.getLogger(__name__)


class RunnerClient:
    def __init__(self, process: asyncio.subprocess.Process, stall_timeout: float) -> None:
        self._process = process
        self._ids = itertools.count(1)
        self._sinks: dict[int, Callable[[Event], None]] = {}
        # By job: the deltas that it has sent, and any limit on them.
        self._deltas, self._allowed = Counter[int](), dict[int, int]()
        self.pid = process.pid
        self._reports: dict[int, asyncio.Future[Status]] = {}
        self._loaded: asyncio.Queue[Loaded | Failed] = asyncio.Queue()
        self._events = 0
        self._writes_files = False
        self.on_claim: Callable[[CacheReport], None] = lambda _: None
        self.lacks_memory: Callable[[], bool] = lambda: False
        self._stall: str | None = None
        # The GPUs that its model is placed on.
        self.gpus: list[DeviceInfo] = []
        self._watching = asyncio.create_task(self._watch(stall_timeout))
        # Done once the process has ended.
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, stall_timeout: float) -> "RunnerClient":
        """The process does its imports, and then waits to be told which model to load."""
        # Ctrl+C at a terminal is the server's to act on.
        executable, env, options = PLATFORM.child_settings()
        process = await asyncio.create_subprocess_exec(
            # -P keeps the files of the current folder from standing in for modules.
            *(executable, "-P", "-m", "wherry.runner.process"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=_ONE_THREAD | dict(os.environ) | env,
            **options,
        )
        PLATFORM.end_with_us(process.pid)
        return cls(process, stall_timeout)

    @cached_property
    def _watched(self) -> psutil.Process:
        return psutil.Process(self.pid)

    @property
    def held_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(self._watched.memory_info().rss)
        return 0

    @property
    def private_bytes(self) -> int:
        """The held bytes without those of mapped files, where the system counts those as free."""
        with suppress(psutil.Error):
            return PLATFORM.private_bytes(self.pid, self._watched.memory_info())
        return 0

    @property
    def has_lost_gpus(self) -> bool:
        """wgpu aborts when its device is lost, and a driver may crash in any way or hang."""
        has_crashed = self._process.returncode not in (None, *_ENDED_FROM_OUTSIDE)
        return bool(self.gpus) and (has_crashed or self._stall is not None)

    async def load(self, command: Load) -> Loaded:
        self._send(command)
        response = await self._loaded.get()
        if isinstance(response, Failed):
            raise response.error()
        self._writes_files = response.writes_files
        return response

    def grant(self, grant: CacheGrant) -> None:
        self._send(grant)

    def submit(
        self,
        job: Job,
        sink: Callable[[Event], None],
        request_id: str,
        times_kernels: bool,
        adapter: Path | None,
    ) -> int:
        id = next(self._ids)
        if self.ended.done():
            sink(self._death())
        else:
            self._send(Submit(id, job, request_id, times_kernels, adapter))
            self._sinks[id] = sink
        return id

    async def status(self) -> Status | None:
        """The engine's status, or None if the process does not answer soon."""
        id = next(self._ids)
        response = self._reports[id] = asyncio.get_running_loop().create_future()
        self._send(Report(id))
        try:
            await asyncio.wait(
                (response, self.ended), timeout=_REPORT_SECONDS, return_when="FIRST_COMPLETED"
            )
        finally:
            del self._reports[id]
        return response.result() if response.done() else None

    def allow(self, id: int, deltas: int) -> None:
        self._allowed[id] = deltas
        self._send(Allow(id, deltas))

    def cancel(self, id: int) -> None:
        self._allowed.pop(id, None)
        del self._deltas[id]
        if self._sinks.pop(id, None):
            self._send(Cancel(id))

    def retire(self) -> None:
        """Stops the process, but with no hurry."""
        if self._writes_files:
            self._send(Retire())
            asyncio.get_running_loop().call_later(SECONDS_TO_RETIRE, self.stop)
        else:
            self._kill()

    def stop(self) -> None:
        if self._writes_files and self._process.stdin:
            self._process.stdin.close()
            asyncio.get_running_loop().call_later(SECONDS_TO_FINISH, self._kill)
        else:
            self._kill()

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()

    def _send(self, command: Command) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(frame(command))

    async def _watch(self, timeout: float) -> None:
        """Ends a process that has work and does none of it, so that the next request loads anew."""
        if timeout == math.inf:
            return
        last: tuple[int, ...] = ()
        idle_checks = 0
        while idle_checks < _CHECKS_TO_STALL:
            await asyncio.sleep(timeout / _CHECKS_TO_STALL)
            # A long prompt sends no events, so the engine's own counts are asked for.
            status = await self.status() if self._sinks else None
            counts = (
                (status.prompt_tokens, status.output_tokens + status.tower_layers)
                if status
                else last[1:]
            )
            progress = (self._events, *counts)
            unpaused = (self._deltas[id] < self._allowed.get(id, math.inf) for id in self._sinks)
            has_work = any(unpaused) and not self.lacks_memory()
            idle_checks = idle_checks + 1 if has_work and progress == last else 0
            last = progress
        self._stall = (
            f"the model's process made no progress for {timeout:g} s and was ended; try again, "
            "or raise WHERRY_STALL_TIMEOUT if the model is just that slow"
        )
        _log.error("%s", self._stall)
        self._kill()

    async def _read(self) -> None:
        source = self._process.stdout
        assert source
        try:
            while True:
                size = int.from_bytes(await source.readexactly(HEADER_BYTES))
                for id, response in decode_responses(await source.readexactly(size)):
                    self._deliver(id, response)
        except asyncio.IncompleteReadError:
            await self._process.wait()
        finally:
            self._watching.cancel()
            self._kill()
            self._loaded.put_nowait(self._death())
            for id in list(self._sinks):
                self._deliver(id, self._death())

    def _deliver(self, id: int, response: Event | Loaded | Status | CacheReport) -> None:
        if isinstance(response, CacheReport):
            self.on_claim(response)
        elif isinstance(response, Status):
            if id in self._reports:
                self._reports[id].set_result(response)
        elif isinstance(response, Loaded) or (isinstance(response, Failed) and id == LOAD_ID):
            self._loaded.put_nowait(response)
        elif sink := self._sinks.pop(id, None) if is_last(response) else self._sinks.get(id):
            self._events += 1
            self._deltas[id] += isinstance(response, Delta)
            sink(response)

    def _death(self) -> Failed:
        names = " or ".join(dict.fromkeys(gpu.name for gpu in self.gpus))
        cause = f"as the {names} was lost" if self.has_lost_gpus else "perhaps for lack of memory"
        unexpected = (
            f"the model's process ended unexpectedly (exit status {self._process.returncode}), "
            f"{cause}; see the server's log, and try again"
        )
        return Failed.of(WherryError(self._stall or unexpected))
