"""The calls that differ between a real GPU and Triton's interpreter."""

import contextvars
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from timeit import timeit
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import triton

from wherry.backends.devices import DeviceError, DeviceInfo
from wherry.config import EngineConfig
from wherry.graph.ops import Op
from wherry.system.cores import cores

_THREAD_REGISTERS, _PROGRAM_REGISTERS = 255, 65536
# Of a GPU's clock: more than the host takes to launch a kernel.
_LAUNCH_CYCLES = 150_000


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    # Those whose main work it does.
    ops: tuple[Op, ...] = ()

    def __call__(self) -> None:
        self.kernel[self.grid](**self._with_options())

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self._with_options())

    def _with_options(self) -> dict[str, Any]:
        """Adds a register limit, without which the assembler may spill to fit more programs."""
        threads = 32 * self.arguments.get("num_warps", 4)
        return {"maxnreg": min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // threads)} | self.arguments


class Device(Protocol):
    gpu: DeviceInfo
    place: torch.device

    def in_use(self) -> AbstractContextManager[None]:
        """A context within which this thread's work goes to the device, in order."""

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device can copy while the host does other work."""

    def mark(self) -> Callable[[], None]:
        """Gives a function that waits for all of the work so far."""

    def compile(self, launches: Sequence[Launch]) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Gives a function that launches all of them."""

    def time(self, launches: Sequence[Launch]) -> list[int]:
        """Runs the launches, and gives each one's nanoseconds."""

    def release_spare_memory(self) -> None: ...


def open_device(gpu: DeviceInfo, config: EngineConfig) -> Device:
    return Interpreter(gpu) if config.triton_interprets else CudaDevice(gpu, config.triton_cache)


def launch_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()


class CudaDevice:
    # PyTorch lets a process record one graph at a time.
    _capturing = threading.Lock()

    def __init__(self, gpu: DeviceInfo, cache_folder: Path) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"PyTorch {torch.__version__} cannot use it; install a build of PyTorch for the "
                "version of CUDA that nvidia-smi shows"
            )
        self.gpu, self.place = gpu, torch.device("cuda", gpu.index)
        self._stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        triton.knobs.cache.dir = str(cache_folder)
        try:
            with self.in_use():
                triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise DeviceError(
                f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
            ) from None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with torch.cuda.device(self.place), torch.cuda.stream(self._stream):
            yield

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, pin_memory=True)

    def mark(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait

    def compile(self, launches: Sequence[Launch]) -> None:
        try:
            compile_together(launches)
            # Their counts are still zero. This loads them onto the GPU, which a capture may not.
            launch_all(launches)
        except (triton.TritonError, subprocess.CalledProcessError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise DeviceError(
                f"Triton {triton.__version__} cannot build a kernel for it ({cause}); "
                "install Triton 3.7, or report this"
            ) from error

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with self._capturing:
            # Other threads may be loading another model meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch_all(launches)
            finally:
                graph.capture_end()
        return graph.replay

    def time(self, launches: Sequence[Launch]) -> list[int]:
        # The GPU is held up while they are launched, so that the host's slowness does not count.
        torch.cuda._sleep(_LAUNCH_CYCLES * len(launches))  # type: ignore[no-untyped-call]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(launches) + 1)]  # type: ignore[no-untyped-call]
        events[0].record()
        for launch, event in zip(launches, events[1:], strict=True):
            launch()
            event.record()
        events[-1].synchronize()
        return [round(1e6 * start.elapsed_time(end)) for start, end in pairwise(events)]

    def release_spare_memory(self) -> None:
        torch.cuda.empty_cache()


def compile_together(launches: Sequence[Launch]) -> None:
    def compile_all() -> None:
        with ThreadPoolExecutor(cores().physical) as pool, triton.AsyncCompileMode(pool):
            for launch in launches:
                launch.compile()

    # After an error, Triton before 3.8 leaves its mode switched on in the context.
    contextvars.copy_context().run(compile_all)


class Interpreter:
    # It patches Triton's language while a kernel runs, for every thread.
    _turn = threading.RLock()

    def __init__(self, gpu: DeviceInfo) -> None:
        self.gpu, self.place = gpu, torch.device("cpu")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        # Lanes that are masked off compute with whatever they hold.
        with self._turn, np.errstate(all="ignore"):
            yield

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def compile(self, launches: Sequence[Launch]) -> None:
        """The interpreter runs the kernels' source."""

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return partial(launch_all, launches)

    def time(self, launches: Sequence[Launch]) -> list[int]:
        return [round(1e9 * timeit(launch.__call__, number=1)) for launch in launches]

    def release_spare_memory(self) -> None:
        """The host's allocator keeps none."""
