"""Reads one tool call, from its trigger to the end of its arguments."""

import re
from collections.abc import Callable, Mapping

from wherry.protocol.messages import Delta, Json
from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import CallInProgress, Document, decoded
from wherry.text.reply.parameters import ParameterReader
from wherry.text.reply.syntax import BRACKETS, CallSyntax, Parameters
from wherry.text.reply.values import read_keywords, read_members, read_value
from wherry.text.schemas import properties

_NAME, _ID = re.compile(r"[\w.:/-]*"), re.compile(r"[\w-]*")
# Mistral's newer models write these, whatever their template shows.
_CALL_ID, _ARGS = "[CALL_ID]", "[ARGS]"


class CallReader:
    """`tools` holds the schema of each tool that was offered.

    A call that has its format's marks counts under any name, since an agent can answer a wrong
    one and go on.
    """

    def __init__(
        self,
        syntax: CallSyntax,
        tools: Mapping[str, Json],
        cursor: Cursor,
        emit: Callable[[Delta], None],
    ) -> None:
        self.count = 0
        self._tools, self._cursor, self._emit = tools, cursor, emit
        self._notation, self._is_marked = syntax.notation, False
        self._parameters = None
        if isinstance(syntax.notation, Parameters):
            self._parameters = ParameterReader(syntax, syntax.notation, cursor)
        self._name_key, arguments_key = syntax.envelope_keys
        self._argument_keys = (arguments_key, "arguments", "parameters")
        self._triggers = tuple({head.trigger for head in syntax.all_heads} - {*BRACKETS, ""})
        self._id_leads = (*syntax.words_before_ids, _CALL_ID)
        self._ending = syntax.ending.split()[-1:]
        self._name_leads = tuple(syntax.words_before_names)
        self._before_name = Markers([*syntax.leading_words, *tools])
        self._after_name = Markers(syntax.leading_words - {"["} | {_CALL_ID, _ARGS})
        self._trailing = Markers(syntax.trailing_words)

    def read(self, is_first: bool = True) -> Reading[bool]:
        """Reads a call, and returns whether there was one.

        If not, the cursor has passed only text.
        """
        count, cursor = self.count, self._cursor
        self._is_marked &= not is_first
        try:
            name, lead = yield from self._name()
            if not name:
                yield from self._envelope()
            else:
                has_body = False
                while word := (yield from self._word(self._after_name)):
                    has_body = word.endswith("<|message|>")
                if has_body and lead.endswith("to=") and (yield from cursor.ahead(1)) != "{":
                    yield from self._code(name)
                else:
                    yield from self._arguments(name)
        except MalformedError:
            # A call whose arguments are whole stands, even if what is around them is not.
            return self.count > count
        cursor.passed()
        return True

    def skip_closing(self) -> Reading[str]:
        """Returns what is left of a broken envelope."""
        rest = self._cursor.passed().strip()
        while word := (yield from self._cursor.token(self._trailing)):
            # Nothing else would tell prose from the name of one more call.
            self._is_marked &= self._notation != "python" or word not in self._ending
        self._cursor.passed()
        return rest

    def _name(self) -> Reading[tuple[str, str]]:
        """The name, unless an envelope holds it, and the markup just before it."""
        lead = ""
        while True:
            word = yield from self._word(self._before_name)
            is_name_due = bool(lead) and lead.endswith(self._name_leads)
            if self._notation == "python":
                is_name_due = self._is_marked
            # A name may begin as a tool's does, or as a word of the markup.
            may_go_on = is_name_due and (not word or word[-1].isalnum() or word in self._tools)
            rest = (yield from self._cursor.run(_NAME)) if may_go_on else ""
            if rest or not word or word in self._tools:
                return self._less_id(word + rest), lead
            self._is_marked |= word.startswith(self._triggers)
            lead = word

    def _word(self, markers: Markers) -> Reading[str]:
        word = yield from self._cursor.token(markers)
        if word.endswith(self._id_leads) and word not in self._tools:
            yield from self._cursor.run(_ID)
        return word

    def _less_id(self, name: str) -> str:
        """Kimi's ids follow a colon, which a name may hold too."""
        lead = next((lead for lead in self._id_leads if lead in name), "")
        return name.rpartition(lead)[0] if lead and name not in self._tools else name

    def _code(self, name: str) -> Reading[None]:
        """gpt-oss gives python bare text, which becomes the tool's first argument."""
        parts: list[str] = []
        yield from self._cursor.until(Markers(["<|end|>", "<|call|>"]), parts.append)
        if not parts or self._cursor.is_cut:
            raise MalformedError
        call = self._begin(name)
        call.put({next(iter(properties(self._tools.get(name, {}))), "code"): "".join(parts)})
        self._finish(call)

    def _begin(self, name: str) -> CallInProgress:
        return CallInProgress(name, self._tools.get(name, {}), self._emit)

    def _is_name(self, name: object) -> bool:
        is_word = isinstance(name, str) and bool(name and _NAME.fullmatch(name))
        return (isinstance(name, str) and name in self._tools) or (is_word and self._is_marked)

    def _arguments(self, name: str, is_json: bool = False) -> Reading[None]:
        call = self._begin(name)
        try:
            if self._parameters and not is_json:
                yield from self._parameters.read(call, self._tools.get(name, {}))
            elif self._notation == "python" and self._is_marked and not is_json:
                yield from read_keywords(self._cursor, call)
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
            key = "name" if key == self._name_key else key
            is_due = key in self._argument_keys and "name" in fields and self.count == count
            if is_due and is_object:
                yield from self._arguments(fields["name"], is_json=True)
                return
            yield from read_value(cursor, document := Document())
            fields[key] = value = document.value()
            if key == "name" and not self._is_name(value):
                raise MalformedError

        if (yield from cursor.ahead(1)) != "{":
            raise MalformedError
        cursor.advance(1)
        yield from read_members(cursor, member)
        if self.count == count:
            name, arguments = self._unpacked(fields)
            call = self._begin(name)
            call.put(arguments)
            self._finish(call)

    def _unpacked(self, fields: Json) -> tuple[str, Json]:
        """The less usual envelopes, which are known for calls only once they are whole."""
        inner = fields["function"] if isinstance(fields.get("function"), dict) else fields
        if isinstance(name := inner.get("name"), str):
            rest = {key: value for key, value in inner.items() if key != "name"}
            usual = rest if name in self._tools or not rest else False
            arguments = next((inner[key] for key in self._argument_keys if key in inner), usual)
        elif len(fields) == 1 and fields.keys() <= self._tools.keys():
            ((name, arguments),) = fields.items()
        else:
            raise MalformedError
        arguments = decoded(arguments) if isinstance(arguments, str) else arguments
        if not self._is_name(name) or not isinstance(arguments, dict | None):
            raise MalformedError
        return name, arguments or {}

    def _finish(self, call: CallInProgress) -> None:
        call.finish()
        self.count += 1
        self._cursor.passed()
