"""Runs a parsed template."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from wherry.text.budget import Budget
from wherry.text.go.functions import FUNCTIONS
from wherry.text.go.lexer import template_error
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
from wherry.text.go.values import ExecutionError, field_of, is_true, shown

_Scope = ChainMap[str, object]


def execute(tree: Tree, data: Mapping[str, object], budget: Budget) -> str:
    run = _Run(tree, budget)
    try:
        run.nodes(tree.nodes, ChainMap({"$": data, ".": data}))
    except ExecutionError as error:
        raise template_error(run.line, str(error)) from None
    except RecursionError:
        raise template_error(run.line, "templates or values nest too deeply") from None
    return "".join(run.output)


class _Run:
    def __init__(self, tree: Tree, budget: Budget) -> None:
        self._tree, self._budget = tree, budget
        self.output: list[str] = []
        self.line = 1

    def nodes(self, nodes: tuple[Node, ...], scope: _Scope) -> Jump | None:
        """Returns the `break` or `continue` that cut them short, if one did."""
        for node in nodes:
            match node:
                case str():
                    self._write(node)
                case Pipeline():
                    value = self._pipeline(node, scope)
                    if not node.variables:
                        self._write("<no value>" if value is None else shown(value))
                case Block():
                    if jump := self._block(node, scope.new_child()):
                        return jump
                case Jump():
                    return node
                case Include():
                    self._include(node, scope)
        return None

    def _write(self, text: str) -> None:
        self._budget.step()
        self._budget.spend(len(text))
        self.output.append(text)

    def _include(self, node: Include, scope: _Scope) -> None:
        self._budget.step()
        if node.name not in self._tree.definitions:
            raise ExecutionError(f"there is no template {node.name!r}")
        dot = node.pipeline and self._pipeline(node.pipeline, scope)
        self.nodes(self._tree.definitions[node.name], ChainMap({"$": dot, ".": dot}))

    def _block(self, block: Block, scope: _Scope) -> Jump | None:
        value = self._pipeline(block.pipeline, scope)
        if not is_true(value):
            return self.nodes(block.otherwise, scope)
        if block.keyword != "range":
            return self.nodes(
                block.body, scope.new_child({".": value} if block.keyword == "with" else {})
            )
        for key, item in _entries(value):
            self._budget.step()
            for name, bound in zip(reversed(block.pipeline.variables), (item, key), strict=False):
                _assign(scope, name, bound)
            if self.nodes(block.body, scope.new_child({".": item})) == Jump("break"):
                break
        return None

    def _pipeline(self, pipeline: Pipeline, scope: _Scope) -> object:
        self.line = pipeline.line
        piped: tuple[object, ...] = ()
        for command in pipeline.commands:
            piped = (self._value(command, scope, piped),)
        for name in pipeline.variables:
            if pipeline.declares:
                scope[name] = None
            _assign(scope, name, piped[0])
        return piped[0]

    def _value(
        self, expression: Expression, scope: _Scope, piped: tuple[object, ...] = ()
    ) -> object:
        self._budget.step()
        match expression:
            case Constant():
                return expression.value
            case Path(start=start):
                value = scope.get(start) if isinstance(start, str) else self._pipeline(start, scope)
                for name in expression.fields:
                    value = field_of(value, name)
                return value
            case Call():
                arguments = (self._value(argument, scope) for argument in expression.arguments)
                return self._call(expression.function, chain(arguments, piped))

    def _call(self, name: str, arguments: Iterator[object]) -> object:
        if name in ("and", "or"):
            value = None
            for value in arguments:
                if is_true(value) == (name == "or"):
                    break
            return value
        given = list(arguments)
        if name.startswith("print"):
            self._budget.spend(sum(len(shown(value)) for value in given))
        try:
            result = FUNCTIONS[name](*given)
        except (TypeError, ValueError, OverflowError):
            raise ExecutionError(f"{name} cannot take these {len(given)} arguments") from None
        self._budget.spend(len(result) if isinstance(result, str) else 0)
        return result


def _assign(scope: _Scope, name: str, value: object) -> None:
    next((frame for frame in scope.maps if name in frame), scope)[name] = value


def _entries(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return ((key, value[key]) for key in sorted(value))
    if isinstance(value, list):
        return enumerate(value)
    if type(value) is int:
        return enumerate(range(value))
    raise ExecutionError(f"range cannot go over {shown(value)[:40]!r}")
