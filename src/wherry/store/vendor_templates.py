"""Fetches and keeps a vendor's chat template, for the models whose files lack it."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wherry.config import StoreConfig
from wherry.errors import WherryError
from wherry.store.progress import Report, Status
from wherry.store.stored import StoredModel
from wherry.system.files import decode_text, write_atomically
from wherry.text.builtin.names import BuiltinTemplate
from wherry.text.formats import builtin_in_use, vendors_template
from wherry.text.jinja_template import JinjaSource
from wherry.weights.gguf_file import open_gguf

_log = logging.getLogger(__name__)
# The fetch goes on after this, but nobody waits for it. Some networks swallow what they block.
WAIT_SECONDS = 3.0


class VendorTemplate(NamedTuple):
    """The vendor's template that a built-in format stands in for."""

    builtin: BuiltinTemplate
    # The store's `.wherry`.
    workspace: Path

    @property
    def path(self) -> Path:
        name = self.builtin.vendor.repository.replace("/", "--")
        return self.workspace / "templates" / f"{name}.jinja"

    @property
    def was_tried(self) -> bool:
        return self._revision.exists()

    @property
    def _revision(self) -> Path:
        """The file that holds the revision. It is empty after a try that failed."""
        return self.path.with_suffix(".revision")

    def read(self) -> str:
        """The kept template's text, which is empty unless it is of the right format."""
        with suppress(OSError, WherryError):
            text = decode_text(self.path.read_bytes(), self.path.name)
            return text if vendors_template(text, self.builtin) else ""
        return ""

    def fetch(self, config: StoreConfig) -> str:
        """Tries once, and says what came of it. Offline by choice, it says nothing."""
        if config.is_hub_offline:
            return ""
        outcome = ["it has not answered yet"]
        thread = threading.Thread(target=self._fetch, args=(config, outcome), daemon=True)
        thread.start()
        thread.join(WAIT_SECONDS)
        repository = self.builtin.vendor.repository
        note = f"asked Hugging Face for the chat template of {repository}: {outcome[-1]}"
        _log.info("%s", note)
        return note

    def advice(self, label: str) -> str:
        return (
            f"{label} has no chat template, so its prompt is wherry's own rendering of its format; "
            f"for the vendor's, pull the model while Hugging Face can be reached, or save that of "
            f"{self.builtin.vendor.repository} as .wherry/templates/{self.path.name} in the store"
        )

    def _fetch(self, config: StoreConfig, outcome: list[str]) -> None:
        from wherry.store.hub_client import chat_template  # Its library is slow to import.

        try:
            write_atomically(self._revision, b"")
            text, revision = chat_template(config, self.builtin.vendor.repository)
            if not vendors_template(text, self.builtin):
                raise WherryError("what it holds is not of this model's format")
            write_atomically(self.path, text.encode())
            write_atomically(self._revision, revision.encode())
            outcome.append(f"keeping revision {revision[:12]}")
        except (WherryError, OSError) as error:
            outcome.append(f"going on without it, since {error}")


def fetch_for_pull(config: StoreConfig, model: StoredModel, report: Report) -> None:
    if not (model.renderer or model.parser):
        return
    with suppress(WherryError):
        jinja = JinjaSource.of(open_gguf(model.weights_path).metadata)
        go_source = model.go_template(has_jinja=bool(jinja))
        if builtin := builtin_in_use(go_source, jinja, model.renderer, model.parser):
            template = VendorTemplate(builtin, model.blobs.workspace.folder)
            if not template.read() and (note := template.fetch(config)):
                report(Status(note))
