"""Which NVIDIA cards there are to use. Nothing here imports PyTorch."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

from wherry import machine, settings
from wherry.errors import WherryError

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# Ampere. Older cards lack the copies and the tensor cores that the kernels are built around.
_LEAST_CAPABILITY = 80
_PROBE_SECONDS = 60
_INSTALL = 'run pip install ".[cuda]" in wherry\'s folder'


class Card(msgspec.Struct, frozen=True):
    index: int
    name: str
    # 86 for sm_86, and 0 for Triton's interpreter.
    capability: int
    processors: int
    # The most that one program of a kernel may have.
    shared_bytes: int
    total_bytes: int
    free_bytes: int


class CardError(WherryError):
    """Why a card cannot be used."""


class CardFullError(CardError):
    def __init__(self, card: Card) -> None:
        super().__init__(f"the {card.name} ran out of memory")
        self.card = card


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def usable_cards() -> tuple[list[Card], list[str]]:
    """With a note if a card is left unused. It can take a second for each."""
    backend = settings.backend()
    if backend == "cpu":
        return [], []
    try:
        cards = _cards(is_forced=backend == "cuda")
    except CardError as error:
        if backend == "cuda":
            raise WherryError(f"WHERRY_BACKEND is cuda, but {error}") from None
        return [], [str(error)]
    overhead = settings.gpu_overhead()
    usable = [
        msgspec.structs.replace(
            card, total_bytes=card.total_bytes - overhead, free_bytes=card.free_bytes - overhead
        )
        for card in cards
        if not _is_too_old(card)
    ]
    return usable, [_too_old(card) for card in cards if _is_too_old(card)]


def _cards(is_forced: bool) -> list[Card]:
    is_installed = all(map(find_spec, ("torch", "triton")))
    cards = (_probed() if is_installed else _probed_once()) if _has_driver() else []
    if not is_installed and (cards or is_forced):
        subject = f"the {cards[0].name} is not used, since " if cards and not is_forced else ""
        raise CardError(f"{subject}the cuda extra is not installed; {_INSTALL}")
    if not cards and is_forced:
        if not is_interpreted():
            raise CardError(
                "no NVIDIA card is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or unset it"
            )
        size = machine.available_memory() // 2
        return [Card(0, "Triton interpreter", 0, 1, sys.maxsize, size, size)]
    if cards and all(map(_is_too_old, cards)):
        raise CardError(_too_old(cards[0]))
    return cards


def _is_too_old(card: Card) -> bool:
    return 0 < card.capability < _LEAST_CAPABILITY


def _too_old(card: Card) -> str:
    return f"the {card.name} is too old to be used; it takes an RTX 30, an A100 or a later card"


@cache
def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def _probed() -> list[Card]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py")), _DRIVER]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise CardError("NVIDIA's driver does not answer; check nvidia-smi") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise CardError(f"NVIDIA's driver failed ({cause}); check nvidia-smi")
    return msgspec.json.decode(done.stdout, type=list[Card])


_probed_once = cache(_probed)
