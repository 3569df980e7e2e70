"""Stores in a test's own folders."""

from dataclasses import replace

from wherry.config import StoreConfig
from wherry.store.store import Store


def store_at(root, borrowed=()):
    return Store(replace(StoreConfig.from_env(), root=root, borrowed=tuple(borrowed)))
