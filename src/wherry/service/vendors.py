"""Gets a vendor's template when a model is first asked to use tools."""

import logging
from dataclasses import replace

from wherry.config import StoreConfig
from wherry.runner.model_spec import ModelSpec

_log = logging.getLogger(__name__)


class VendorFetcher:
    def __init__(self, config: StoreConfig) -> None:
        self._config = config
        # The models whose replies have said how to get their vendor's template.
        self._advised: set[str] = set()

    def ready_for_tools(self, spec: ModelSpec, is_answered: bool) -> tuple[ModelSpec, list[str]]:
        """Gives the spec with its vendor's template, if that is to be had, and warnings."""
        if not (vendor := spec.vendor) or spec.vendors_text:
            return spec, []
        is_ollamas = spec.stored and spec.stored.is_ollamas
        notes = [vendor.fetch(self._config)] if is_ollamas and not vendor.was_tried else []
        fresh = replace(spec).read_ahead()
        if not fresh.vendors_text and is_answered and spec.label not in self._advised:
            self._advised.add(spec.label)
            notes.append(advice := vendor.advice(spec.label))
            _log.warning("%s", advice)
        return fresh, list(filter(None, notes))
