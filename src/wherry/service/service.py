"""Finds models, and gives each request a handle on one."""

import asyncio
from collections.abc import Mapping

from wherry.config import EngineConfig
from wherry.hosting.host import ModelHost
from wherry.runner.model_spec import ModelSpec
from wherry.service.handle import ModelHandle
from wherry.service.state import RequestState
from wherry.service.vendors import VendorFetcher
from wherry.store.names import ModelName
from wherry.store.store import Store
from wherry.store.stored import StoredModel
from wherry.system.weight_cache import WeightCache


class Service:
    def __init__(self, store: Store, host: ModelHost, config: EngineConfig) -> None:
        self.store, self._host, self.config = store, host, config
        self._vendors = VendorFetcher(store.config)

    def spec(self, model: StoredModel) -> ModelSpec:
        return ModelSpec.of(model, self.config)

    def delete(self, name: ModelName) -> None:
        """Removes a model, and any repacked copy of weights that no other has. It blocks."""
        self.store.delete(name)
        WeightCache(self.config).prune()

    def tidy(self) -> None:
        """Removes what no model needs. It blocks."""
        self.store.tidy()
        WeightCache(self.config).prune()

    def find(self, name: str) -> ModelSpec:
        """Reads files, so it is called off the event loop."""
        return self.spec(self.store.get(ModelName.parse(name))).read_ahead()

    async def model(
        self,
        model: str | ModelSpec,
        state: RequestState,
        options: Mapping[str, object] | None = None,
        keep_alive: float | str | None = None,
    ) -> ModelHandle:
        """`model` is a stored model's name, or a model that has been found already."""
        spec = await asyncio.to_thread(self.find, model) if isinstance(model, str) else model
        return ModelHandle(self._host, self._vendors, spec, state, options or {}, keep_alive)
