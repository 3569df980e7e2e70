"""With this folder on PYTHONPATH, Python reaches only loopback, and notes any other attempt."""

import os
import socket
import sys
from pathlib import Path

_OWN = (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname())
# Those that the test has made itself.
_OWN += tuple(os.environ.get("OWN_HOSTS", "").split())


def _refuse_others(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _OWN:
        with Path(os.environ["REFUSED_HOSTS"]).open("a") as file:
            print(host, sys.argv[0], file=file)
        raise ConnectionRefusedError(f"{host} is not loopback")


sys.addaudithook(_refuse_others)
