"""Linux. Its cores and cgroups are files, which `cores` and `machine` read."""

import ctypes
from typing import Any

from wherry.system.platforms.base import Platform

_HUGEPAGE = 14
# As bits of AT_HWCAP and AT_HWCAP2.
_DOT_PRODUCT, _I8MM = (16, 1 << 20), (26, 1 << 13)
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_AMX_REQUEST = tuple(map(ctypes.c_long, (158, 0x1023, 18)))


class Linux(Platform):
    def prefer_huge_pages(self, address: int, size: int) -> None:
        self._advise(address, size, _HUGEPAGE)

    def private_bytes(self, pid: int, sizes: Any) -> int:
        return int(sizes.rss - sizes.shared)

    def arm_features(self) -> tuple[bool, bool]:
        dot, i8mm = (self._library.getauxval(word) & bit for word, bit in (_DOT_PRODUCT, _I8MM))
        return bool(dot), bool(i8mm)

    def request_amx(self) -> bool:
        return not self._library.syscall(*_AMX_REQUEST)
