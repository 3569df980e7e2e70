"""All that differs between operating systems."""

import ctypes
import sys

from wherry.system.platforms.base import Platform

PLATFORM: Platform
if sys.platform == "win32":
    from wherry.system.platforms.windows import Windows

    PLATFORM = Windows(ctypes.WinDLL)
elif sys.platform == "darwin":
    from wherry.system.platforms.darwin import Darwin

    PLATFORM = Darwin(ctypes.CDLL(None))
else:
    from wherry.system.platforms.linux import Linux

    PLATFORM = Linux(ctypes.CDLL(None))
