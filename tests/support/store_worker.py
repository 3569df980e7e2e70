"""Changes a store at random until it is killed."""

import random

from wherry.errors import NotFoundError
from wherry.store import download
from wherry.store.create import CreateRequest, create
from wherry.store.names import ModelName
from wherry.store.pull import pull

from support.stores import store_at


def work(root, published, seed, done):
    """Any error but a source that another process has removed ends it with a status of 1."""
    download.LEAST_PART_BYTES = 30_000
    chance, store = random.Random(seed), store_at(root)
    local = [ModelName.parse(name) for name in ("a", "b", "crew/c")]
    pulled = list(map(ModelName.parse, published))
    while True:
        source, target = chance.choice(local + pulled), chance.choice(local)
        action = chance.choice(["pull", "create", "copy", "remove", "remove", "tidy"])
        try:
            if action == "pull":
                pull(store, chance.choice(pulled), lambda _: None, insecure=True)
            elif action == "create":
                request = CreateRequest(parent=str(source), system=chance.choice("xyz"))
                create(store, target, request, lambda _: None)
            elif action == "copy":
                store.copy(source, target)
            else:
                store.delete(source) if action == "remove" else store.tidy()
        except NotFoundError as error:
            assert str(error).startswith(f"model '{source}' not found") and action != "pull"
        done.send_bytes(action.encode())
