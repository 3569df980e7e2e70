"""Reads one tool call, from its trigger to the end of its arguments."""

from collections.abc import Callable, Mapping

from wherry.messages import Delta, Json
from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import CallInProgress, Document, decoded
from wherry.text.reply.parameters import read_parameters
from wherry.text.reply.syntax import CallSyntax
from wherry.text.reply.values import read_members, read_value

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """`tools` holds the schema of each tool that may be called."""

    def __init__(
        self,
        syntax: CallSyntax,
        tools: Mapping[str, Json],
        cursor: Cursor,
        emit: Callable[[Delta], None],
    ) -> None:
        self.count = 0
        self._tools, self._cursor, self._emit = tools, cursor, emit
        self._is_xml = syntax.notation == "xml"
        self._before_name = Markers([*syntax.leading_words, *tools])
        self._after_name = Markers(syntax.leading_words - {"["})
        self._trailing = Markers(syntax.trailing_words)

    def read(self) -> Reading[bool]:
        """Whether there was a call. If not, the cursor has passed only text."""
        count, cursor = self.count, self._cursor
        try:
            name = yield from cursor.token(self._before_name)
            while name and name not in self._tools:
                name = yield from cursor.token(self._before_name)
            if name:
                while (yield from cursor.token(self._after_name)):
                    pass
                yield from self._arguments(name, self._is_xml)
            else:
                yield from self._envelope()
        except MalformedError:
            # A call whose arguments are whole stands, even if what is around them is not.
            return self.count > count
        cursor.passed()
        return True

    def skip_closing(self) -> Reading[str]:
        """Returns what is left of a broken envelope."""
        rest = self._cursor.passed().strip()
        while (yield from self._cursor.token(self._trailing)):
            pass
        self._cursor.passed()
        return rest

    def _arguments(self, name: str, is_xml: bool = False) -> Reading[None]:
        call = CallInProgress(name, self._emit)
        try:
            if is_xml:
                yield from read_parameters(self._cursor, call, self._tools[name])
            elif (yield from self._cursor.ahead(1)) == "{":
                yield from read_value(self._cursor, call)
            else:
                raise MalformedError
        except MalformedError:
            call.abandon()
            raise
        self._finish(call)

    def _envelope(self) -> Reading[None]:
        """An object that holds the name and the arguments."""
        cursor, count = self._cursor, self.count
        fields: Json = {}

        def member(key: str) -> Reading[None]:
            yield from cursor.space()
            is_object = (yield from cursor.ahead(1)) == "{"
            if key in _ARGUMENT_KEYS and "name" in fields and is_object and self.count == count:
                yield from self._arguments(fields["name"])
                return
            yield from read_value(cursor, document := Document())
            fields[key] = value = document.value()
            if key == "name" and not (isinstance(value, str) and value in self._tools):
                raise MalformedError

        if (yield from cursor.ahead(1)) != "{":
            raise MalformedError
        cursor.advance(1)
        yield from read_members(cursor, member)
        if self.count == count:
            name, arguments = self._unpacked(fields)
            call = CallInProgress(name, self._emit)
            call.put(arguments)
            self._finish(call)

    def _unpacked(self, fields: Json) -> tuple[str, Json]:
        """The less usual envelopes, which are known for calls only once they are whole."""
        inner = fields["function"] if isinstance(fields.get("function"), dict) else fields
        if isinstance(name := inner.get("name"), str):
            rest = {key: value for key, value in inner.items() if key != "name"}
            arguments = next((inner[key] for key in _ARGUMENT_KEYS if key in inner), rest)
        elif len(fields) == 1:
            ((name, arguments),) = fields.items()
        else:
            raise MalformedError
        arguments = decoded(arguments) if isinstance(arguments, str) else arguments
        if name not in self._tools or not isinstance(arguments, dict | None):
            raise MalformedError
        return name, arguments or {}

    def _finish(self, call: CallInProgress) -> None:
        call.finish()
        self.count += 1
        self._cursor.passed()
