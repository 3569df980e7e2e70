"""A replica and the server's end of it, with no Ray between them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from wherry.cluster import front, link
from wherry.cluster.copies import Copies
from wherry.cluster.protocol import BATCHES_PER_RECEIPT
from wherry.cluster.replica import Replica
from wherry.store.store import Store


class Wire:
    """Like Ray, it takes all that the replica sends, whether or not the server reads it."""

    def __init__(self, replica):
        self.replica, self.remotes = replica, [self]
        self.unread, self.flowing = asyncio.Queue(), asyncio.Event()
        self.flowing.set()

    async def answers(self, token):
        self.taking = asyncio.create_task(self._take(token))
        while True:
            batch = await self.unread.get()
            await self.flowing.wait()
            yield batch

    async def obey(self, token, orders):
        self.replica.obey(token, orders)

    async def close(self, reachable):
        await self.replica.close()

    async def _take(self, token):
        async for batch in self.replica.answers(token):
            self.unread.put_nowait(batch)


@pytest.fixture
def connected(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path / "models"))

    @asynccontextmanager
    async def connect():
        wire = Wire(Replica(Copies(tmp_path / "copies"), "here"))
        cluster = front.Cluster(wire, Store.from_settings())
        await cluster.open(print)
        try:
            yield cluster, wire
        finally:
            await cluster.close()

    return connect


async def fall_behind(cluster, wire):
    """Asks for many more answers than the replica may send ahead."""
    wire.flowing.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(front, "_REPORT_SECONDS", 0.02)
        for _ in range(6 * BATCHES_PER_RECEIPT):
            await cluster.occupants()


def test_a_replica_waits_for_a_server_that_falls_behind(connected, caplog):
    async def run():
        async with connected() as (cluster, wire):
            await fall_behind(cluster, wire)
            assert 0 < wire.unread.qsize() <= 2 * BATCHES_PER_RECEIPT
            assert "replica 0 did not report" in caplog.text
            caplog.clear()
            wire.flowing.set()
            for _ in range(6 * BATCHES_PER_RECEIPT):
                await cluster.occupants()
            assert not caplog.text

    asyncio.run(run())


def test_a_new_line_ends_one_that_waits_for_a_lost_server(connected):
    async def run():
        async with connected() as (cluster, wire):
            await fall_behind(cluster, wire)
            assert b"Greeting" in await anext(wire.replica.answers("new"))
            await asyncio.wait_for(wire.taking, 30)

    asyncio.run(run())


def test_a_silent_replica_fails_what_is_open_and_is_found_again(tmp_path, monkeypatch, caplog):
    async def run():
        wire = Wire(Replica(Copies(tmp_path / "copies"), "here"))
        ours, nodes, answers = link.Link(0, wire, Store(tmp_path)), asyncio.Queue(), []
        keeping = asyncio.create_task(ours.keep_up(lambda _: nodes.put_nowait(ours.node), print))
        assert await nodes.get() == "here"
        ours.listen(answers.append)
        with monkeypatch.context() as patch:
            # It is shorter than the replica's beat.
            patch.setattr(link, "SILENCE_SECONDS", 0.05)
            assert await nodes.get() is None
        assert isinstance(*answers, link.LostError) and "silent for 0.05 s" in caplog.text
        assert await nodes.get() == "here"
        keeping.cancel()
        await wire.close([0])

    asyncio.run(run())
