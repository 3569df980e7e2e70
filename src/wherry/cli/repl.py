"""The chat prompt: reads messages and slash commands from a terminal."""

from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import DummyCompleter, NestedCompleter
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from wherry.cli.chat_client import ChatClient
from wherry.cli.client import Json
from wherry.cli.slash import COMMANDS, Chat
from wherry.cli.terminal import note, say
from wherry.errors import WherryError

_QUOTES = '"""'


class _History(FileHistory):
    def __init__(self, chat: Chat, path: Path) -> None:
        self._chat, self._path = chat, path
        super().__init__(self._path)

    def store_string(self, string: str) -> None:
        if self._chat.keeps_history:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)
                super().store_string(string)
            except OSError as error:
                self._chat.keeps_history = False
                note(f"warning: history is off: {self._path} cannot be written ({error.strerror})")


def converse(chat_client: ChatClient, shown: Json) -> None:
    chat_client.load()
    chat = Chat(chat_client, shown)
    history = _History(chat, chat_client.client.config.history)
    session: PromptSession[str] = PromptSession(history=history, key_bindings=_keys())
    while not chat.is_over:
        try:
            text, is_quoted = _read(session)
        except KeyboardInterrupt:
            say("Use Ctrl+D or /bye to exit.")
            continue
        except EOFError:
            return
        try:
            with suppress(KeyboardInterrupt):
                chat.handle(text, is_quoted)
        except WherryError as error:
            note(f"Error: {error}")


def _read(session: PromptSession[str]) -> tuple[str, bool]:
    """A message, and whether all of it was in triple quotes, which may hold several lines."""
    hint = FormattedText([("fg:ansibrightblack", "Send a message (/? for help)")])
    completer = NestedCompleter.from_nested_dict(COMMANDS)
    text = session.prompt(
        ">>> ", placeholder=hint, completer=completer, complete_while_typing=False
    )
    head, quotes, rest = text.partition(_QUOTES)
    if not quotes or head.strip() not in ("", "/set system"):
        return text, False
    while not rest.rstrip().endswith(_QUOTES):
        rest += "\n" + session.prompt("... ", placeholder="", completer=DummyCompleter())
    return head + rest.rstrip().removesuffix(_QUOTES).strip("\n"), not head.strip()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("c-j")
    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-g")
    def edit(event: KeyPressEvent) -> None:
        event.current_buffer.open_in_editor()

    return keys
