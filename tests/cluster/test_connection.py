"""A replica and the server's end of it, with no Ray between them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from wherry.cluster import host, replica_client
from wherry.cluster.blob_cache import BlobCache
from wherry.cluster.protocol import BATCHES_PER_RECEIPT
from wherry.cluster.replica import Replica
from wherry.config import Config, StoreConfig
from wherry.store.store import Store


class Wire:
    """Like Ray, it takes all that the replica sends, whether or not the server reads it."""

    def __init__(self, replica):
        self.replica, self.remotes = replica, [self]
        self.unread, self.flowing = asyncio.Queue(), asyncio.Event()
        self.flowing.set()

    async def responses(self, token):
        self.taking = asyncio.create_task(self._take(token))
        while True:
            batch = await self.unread.get()
            await self.flowing.wait()
            yield batch

    async def handle(self, token, commands):
        self.replica.handle(token, commands)

    async def close(self, reachable):
        await self.replica.close()

    async def _take(self, token):
        async for batch in self.replica.responses(token):
            self.unread.put_nowait(batch)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path / "models"))
    return Store(StoreConfig.from_env())


@pytest.fixture
def wire(tmp_path, store):
    return Wire(Replica(Config.from_env(), BlobCache(tmp_path / "copies", store.config), "here"))


@asynccontextmanager
async def connected(wire, store):
    cluster = host.ClusterHost(wire, Config.from_env())
    await cluster.open(print)
    try:
        yield cluster
    finally:
        await cluster.close()


async def fall_behind(cluster, wire):
    """Asks for many more answers than the replica may send ahead."""
    wire.flowing.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "_REPORT_SECONDS", 0.02)
        for _ in range(6 * BATCHES_PER_RECEIPT):
            await cluster.statuses()


def test_a_replica_waits_for_a_server_that_falls_behind(wire, store, caplog):
    async def run():
        async with connected(wire, store) as cluster:
            await fall_behind(cluster, wire)
            assert 0 < wire.unread.qsize() <= 2 * BATCHES_PER_RECEIPT
            assert "replica 0 did not report" in caplog.text
            caplog.clear()
            wire.flowing.set()
            for _ in range(6 * BATCHES_PER_RECEIPT):
                await cluster.statuses()
            assert not caplog.text

    asyncio.run(run())


def test_a_new_connection_ends_one_that_waits_for_a_lost_server(wire, store):
    async def run():
        async with connected(wire, store) as cluster:
            await fall_behind(cluster, wire)
            assert b"Greeting" in await anext(wire.replica.responses("new"))
            await asyncio.wait_for(wire.taking, 30)

    asyncio.run(run())


def test_a_silent_replica_fails_what_is_open_and_is_found_again(wire, store, monkeypatch, caplog):
    async def run():
        ours, nodes, responses = replica_client.ReplicaClient(0, wire, store), asyncio.Queue(), []
        keeping = asyncio.create_task(ours.keep_up(lambda _: nodes.put_nowait(ours.node), print))
        assert await nodes.get() == "here"
        ours.listen(responses.append)
        with monkeypatch.context() as patch:
            # It is shorter than the replica's beat.
            patch.setattr(replica_client, "SILENCE_SECONDS", 0.05)
            assert await nodes.get() is None
        assert (
            isinstance(*responses, replica_client.LostError) and "silent for 0.05 s" in caplog.text
        )
        assert await nodes.get() == "here"
        keeping.cancel()
        await wire.close([0])

    asyncio.run(run())
