"""Parses a template, and finds the mistakes that Go would find before running it."""

import ast
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from wherry.text.go.functions import FUNCTION_NAMES
from wherry.text.go.lexer import Token, template_error, tokenize
from wherry.text.go.syntax import (
    Block,
    Call,
    Constant,
    Expression,
    Include,
    Jump,
    Node,
    Path,
    Pipeline,
    Tree,
)

MAX_DEPTH = 64
_CONSTANTS = {"true": True, "false": False, "nil": None}
_BlockKeyword = Literal["if", "with", "range"]
_BLOCKS: dict[str, _BlockKeyword] = {"if": "if", "with": "with", "range": "range"}


def parse(source: str) -> Tree:
    return _Parser(source).tree()


class _Parser:
    def __init__(self, source: str) -> None:
        self._tokens = deque([*tokenize(source), Token("end of text", "", source.count("\n") + 1)])
        self._definitions: dict[str, tuple[Node, ...]] = {}
        self._variables = ["$"]
        self._depth = self._loops = 0

    def tree(self) -> Tree:
        return Tree(self._nodes("")[0], self._definitions)

    def _nodes(self, *enders: str) -> tuple[tuple[Node, ...], str]:
        """The nodes up to one of the keywords, which is returned too.

        The empty one is the text's end.
        """
        nodes: list[Node] = []
        while True:
            token = self._tokens.popleft()
            if token.kind == "text":
                nodes.append(token.text)
                continue
            keyword = self._tokens[0].text if token.kind == "open" else ""
            if keyword not in ("", "end", "else"):
                nodes += self._action(keyword)
            elif keyword not in enders:
                problem = (
                    f"unexpected {{{{ {keyword} }}}}" if keyword else "an {{ end }} is missing"
                )
                raise template_error(token.line, problem)
            else:
                if keyword:
                    self._tokens.popleft()
                return tuple(nodes), keyword

    def _action(self, keyword: str) -> list[Node]:
        if keyword not in (*_BLOCKS, "break", "continue", "define", "template", "block"):
            return [self._pipeline("close")]
        line = self._tokens.popleft().line
        if keyword in _BLOCKS:
            return [self._block(_BLOCKS[keyword])]
        if keyword in ("break", "continue"):
            if not self._loops:
                raise template_error(line, f"{keyword} is outside any range")
            self._expect("close")
            return [Jump(keyword)]
        name = str(_literal(self._expect("string")))
        pipeline = None if self._take("close") else self._pipeline("close")
        if keyword != "template":
            self._define(name)
        return [] if keyword == "define" else [Include(name, pipeline)]

    def _define(self, name: str) -> None:
        outside = self._variables, self._loops
        self._variables, self._loops = ["$"], 0
        with self._nested():
            self._definitions[name] = self._nodes("end")[0]
        self._expect("close")
        self._variables, self._loops = outside

    def _block(self, keyword: _BlockKeyword) -> Block:
        known = len(self._variables)
        with self._nested():
            pipeline = self._pipeline("close", most_variables=2 if keyword == "range" else 1)
            self._loops += keyword == "range"
            body, ender = self._nodes("end", "else")
            self._loops -= keyword == "range"
            otherwise: tuple[Node, ...] = ()
            if ender == "else" and self._tokens[0].text in ("if", "with"):
                otherwise = (self._block(_BLOCKS[self._tokens.popleft().text]),)
            else:
                self._expect("close")
                if ender == "else":
                    otherwise = self._nodes("end")[0]
                    self._expect("close")
        del self._variables[known:]
        return Block(keyword, pipeline, body, otherwise)

    def _pipeline(self, ender: str, most_variables: int = 1) -> Pipeline:
        line = self._tokens[0].line
        variables: list[Token] = []
        declares = False
        if self._tokens[0].kind == "variable" and self._tokens[1].text in (":=", "=", ","):
            variables.append(self._tokens.popleft())
            if most_variables > 1 and self._take(","):
                variables.append(self._expect("variable"))
            if not (declares := self._take(":=")):
                self._expect("=")
                for variable in variables:
                    self._check_known(variable)
        commands = [self._command()]
        while self._take("|"):
            commands.append(self._command())
            if not isinstance(commands[-1], Call):
                raise template_error(line, "only a function can follow a |")
        self._expect(ender)
        names = tuple(variable.text for variable in variables)
        self._variables += names if declares else ()
        return Pipeline(tuple(commands), names, declares, line)

    def _command(self) -> Expression:
        line = self._tokens[0].line
        first, arguments = self._operand(), []
        while self._tokens[0].kind != "close" and self._tokens[0].text not in ("|", ")"):
            arguments.append(self._operand())
        if isinstance(first, Call):
            return Call(first.function, tuple(arguments))
        if arguments:
            raise template_error(line, "only a function can take arguments")
        return first

    def _operand(self) -> Expression:
        token = self._tokens.popleft()
        if token.kind in ("string", "character", "number"):
            return Constant(_literal(token))
        if token.kind == "word":
            if token.text not in (*_CONSTANTS, *FUNCTION_NAMES):
                raise template_error(token.line, f"there is no function {token.text!r}")
            return (
                Constant(_CONSTANTS[token.text]) if token.text in _CONSTANTS else Call(token.text)
            )
        start: str | Pipeline = "."
        fields = [token.text[1:]] if token.kind == "field" and token.text != "." else []
        if token.kind == "variable":
            start = self._check_known(token)
        elif token.text == "(":
            with self._nested():
                start = self._pipeline(")")
        elif token.kind != "field":
            raise template_error(token.line, f"a value is missing before {token.text.strip()!r}")
        while self._tokens[0].kind == "field" and self._tokens[0].is_attached:
            fields.append(self._tokens.popleft().text[1:])
        return Path(start, tuple(fields))

    def _check_known(self, variable: Token) -> str:
        if variable.text not in self._variables:
            raise template_error(variable.line, f"{variable.text} is not declared")
        return variable.text

    def _take(self, wanted: str) -> bool:
        """`wanted` is a kind of token, or a symbol."""
        token = self._tokens[0]
        if found := wanted == (token.text if token.kind == "symbol" else token.kind):
            self._tokens.popleft()
        return found

    def _expect(self, wanted: str) -> Token:
        token = self._tokens[0]
        if not self._take(wanted):
            expected = "}}" if wanted == "close" else wanted
            raise template_error(token.line, f"found {token.text.strip()!r} in place of {expected}")
        return token

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise template_error(self._tokens[0].line, f"it nests more than {MAX_DEPTH} deep")
        yield
        self._depth -= 1


def _literal(token: Token) -> str | int | float:
    text = token.text
    if text.startswith("`"):
        return text[1:-1].replace("\r", "")
    try:
        with warnings.catch_warnings(action="error"):
            # Go's literals are Python's, but for octal numbers, which no template uses.
            value: str | int | float = ast.literal_eval(text)
        if token.kind == "character":
            return ord(str(value))
        if isinstance(value, str):
            value.encode()
        elif not abs(float(value)) < 2**63:
            raise OverflowError
    except (ValueError, SyntaxError, TypeError, OverflowError, Warning):
        raise template_error(token.line, f"{text} is not a valid {token.kind}") from None
    return value
