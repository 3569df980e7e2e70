"""Keeps the server busy with a batch's requests, and writes each result as it comes."""

import hashlib
import http.client
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from wherry.cli.batch.requests import Line, Requests
from wherry.cli.batch.results import Response, Result, append, earlier_results
from wherry.cli.client import Client, any_server
from wherry.cli.progress import counting
from wherry.cli.terminal import note
from wherry.config import EngineConfig
from wherry.errors import RequestError, WherryError
from wherry.system.files import check_writable

_BUSY, _INTERNAL, _KEY_REFUSED = 503, 500, 401
# A model's process that crashes fails all of its requests, and not just the one at fault.
_TRIES = 3


def batch(source: Path, target: Path, parallel: int) -> None:
    check_writable(target)
    if target.exists() and target.samefile(source):
        raise RequestError(f"{target} is the input; name another file with -o")
    with ExitStack() as stack:
        stack.enter_context(_alone_with(target))
        requests = stack.enter_context(closing(Requests(source)))
        file, failed = stack.enter_context(target.open("a+b")), 0
        for result in earlier_results(file, target):
            failed += bool(result.error)
            if not requests.mark_done(result.id, result.custom_id, not result.error):
                raise RequestError(
                    f"{target} answers another request under the custom_id {result.custom_id!r}; "
                    "remove that line, or name another file with -o"
                )
        if requests.done:
            note(f"{requests.done} of {requests.total} requests were done earlier")
        if requests.done < requests.total:
            client = stack.enter_context(any_server())
            advance = stack.enter_context(counting("requests", requests.total, requests.done))
            for result in _results(client, requests.to_do(), parallel):
                append(file, result)
                failed += bool(result.error)
                advance()
    errors = f", and {failed} of its lines are errors" if failed else ""
    note(f"{target} has {requests.total} result{'s' * (requests.total != 1)}{errors}")


@contextmanager
def _alone_with(target: Path) -> Iterator[None]:
    name = hashlib.sha256(bytes(target.resolve())).hexdigest()
    try:
        with FileLock(EngineConfig.from_env().cache_folder / "batches" / name, timeout=0):
            yield
    except Timeout:
        raise RequestError(f"another batch is writing {target}; wait for it to end") from None


def _results(client: Client, lines: Iterable[Line], parallel: int) -> Iterator[Result]:
    waiting, arrivals = queue.SimpleQueue[Line | None](), queue.SimpleQueue[Result | Exception]()

    def work() -> None:
        try:
            with closing(client.connect()) as connection:
                for line in iter(waiting.get, None):
                    arrivals.put(_answer(client, connection, line))
        except Exception as error:
            arrivals.put(error)

    def arrival() -> Result:
        if isinstance(result := arrivals.get(), Exception):
            raise WherryError(f"{result}; the same command then goes on from here") from None
        return result

    under_way = 0
    for line in lines:
        if line.fault:
            yield Result(line.id, line.custom_id, None, {"code": "bad_line", "message": line.fault})
            continue
        waiting.put(line)
        if under_way == parallel:
            yield arrival()
        else:
            under_way += 1
            # A thread that waits for a reply must not keep an interrupted command alive.
            threading.Thread(target=work, daemon=True).start()
    for _ in range(under_way):
        waiting.put(None)
    yield from (arrival() for _ in range(under_way))


def _answer(client: Client, connection: http.client.HTTPConnection, line: Line) -> Result:
    for tries in count(1):
        with client.exchange(connection, "POST", line.url, line.body) as response:
            status, data = response.status, response.read()
        if status != _BUSY and (status != _INTERNAL or tries >= _TRIES):
            break
        time.sleep(1)
    # A body stays as it came, with its floats unread.
    body = msgspec.json.decode(data, type=msgspec.Raw)
    answer = Response(status, response.getheader("X-Request-Id", ""), body)
    if status < 400:
        return Result(line.id, line.custom_id, answer)
    error = msgspec.json.decode(data)["error"]
    if status == _KEY_REFUSED:
        raise WherryError(error["message"])
    code = error.get("code") or error["type"]
    return Result(line.id, line.custom_id, answer, {"code": code, "message": error["message"]})
