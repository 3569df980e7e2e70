"""One request's hold on a resident."""

import asyncio
from collections.abc import Callable

from wherry.backends.placement import device_name
from wherry.messages import Event, Job
from wherry.options import Options
from wherry.residency.hosting import Grant
from wherry.residency.resident import Resident
from wherry.residency.runner import Runner


class LocalLease:
    def __init__(self, resident: Resident, options: Options, let_go: Callable[[], None]) -> None:
        self._resident, self._options = resident, options
        self._let_go: Callable[[], None] | None = let_go
        self._job_id: int | None = None

    async def granted(self) -> Grant:
        resident = self._resident
        was_loaded = resident.loaded is not None
        # Other requests may be waiting for the same load.
        await asyncio.shield(resident.loading)
        assert resident.loaded
        grants = resident.loaded.placement.grants
        return Grant(
            [device_name(device) for device, size in grants.items() if size],
            ([] if was_loaded else resident.loaded.notes) + self._unused_options(),
            None if was_loaded else resident.load_phases,
        )

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        self._job_id = self._runner.submit(job, sink, request_id, times_kernels)

    def pause(self, is_paused: bool) -> None:
        if self._job_id and self._let_go:
            self._runner.pause(self._job_id, is_paused)

    def release(self) -> None:
        if let_go := self._let_go:
            self._let_go = None
            if self._job_id:
                self._runner.cancel(self._job_id)
            let_go()

    @property
    def _runner(self) -> Runner:
        assert self._resident.runner
        return self._resident.runner

    def _unused_options(self) -> list[str]:
        return [
            f"option {name} was not used, since these weights are in use with another value; "
            "stop the models that share them first"
            for name in self._resident.unmet(self._options)
        ] + [
            f"option {name} has no effect, since no GPU is in use"
            for name in ("num_gpu", "main_gpu")
            if getattr(self._options, name) > 0 and not self._resident.had_cards
        ]
