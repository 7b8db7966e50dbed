"""A local list that a loop grows becomes an `Items`, which can hold a scan's outputs in one piece.

Each use that `Items` does not stand in for gets the real list.
"""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from hopcompat._roll.convert import comprehensions, syntax
from hopcompat._roll.sites import Growing

_ADDING = ("append", "insert", "extend")
_CONSUMERS = ("stack", "cat", "concat", "concatenate", "len", "sum", "tensor", "as_tensor")


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    """Each value that goes to one variable and nowhere else."""

    def pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr]]:
        if isinstance(target, ast.Name) and value is not None:
            yield target.id, value
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            has_star = any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts))
            for pair in () if has_star else zip(target.elts, value.elts):
                yield from pairs(*pair)

    shared = syntax.declared(function.body, ast.Global) | syntax.declared(function.body, ast.Nonlocal)
    for node in syntax.own_nodes(function.body):
        if isinstance(node, ast.AnnAssign) or (isinstance(node, ast.Assign) and len(node.targets) == 1):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            yield from (pair for pair in pairs(target, node.value) if pair[0] not in shared)


def _is_new_list(node: ast.expr) -> bool:
    is_empty = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "list" and not node.args
    return isinstance(node, ast.List) or is_empty or comprehensions.is_hoisted(node)


def _addition(node: ast.AST) -> tuple[str, str] | None:
    """The list that a node adds to, and how."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and isinstance(node.value, ast.List):
        return (node.target.id, "extend") if isinstance(node.target, ast.Name) else None
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.attr in _ADDING:
        return node.value.id, node.attr
    return None


def _reversed_list(node: ast.AST) -> ast.expr | None:
    """`x`, for `list(reversed(x))`."""
    for name in ("list", "reversed"):
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) == name and len(node.args) == 1):
            return None
        node = node.args[0]
    return node  # type: ignore[return-value]


def grown_in(loops: Sequence[ast.AST]) -> set[str]:
    return {added[0] for node in syntax.own_nodes(loops) if (added := _addition(node))}


def stand_in(function: ast.FunctionDef) -> set[str]:
    """Returns the variables that may hold an `Items`."""
    loops = [node for node in syntax.own_nodes(function.body) if isinstance(node, syntax.LOOPS)]
    grown = grown_in(loops)
    pairs = list(_assignments(function))
    new = [(name, value) for name, value in pairs if _is_new_list(value)]
    new = [(name, value) for name, value in new if name in grown or comprehensions.is_hoisted(value)]
    uses = _Uses({name for name, _ in new}, {value for _, value in new}, function)
    for name, value in pairs:
        if not isinstance(value, ast.Name) and uses.may_be_items(value):
            uses.names.add(name)
            uses.assigned.add(value)
    uses.generic_visit(function)
    return uses.names


def _last_uses(function: ast.FunctionDef) -> set[ast.AST]:
    """The expressions whose list nothing can read afterwards."""
    own = list(syntax.own_nodes(function.body))
    repeated = [node for node in own if isinstance(node, (*syntax.LOOPS, *syntax.COMPREHENSIONS))]
    captured = syntax.names(*[node for node in own if isinstance(node, (*syntax.SCOPES, ast.GeneratorExp))])
    reads = {node.id: node for node in own if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    last: set[ast.AST] = {node for name, node in reads.items() if name not in captured}
    return last.difference(*map(ast.walk, repeated)) | set(filter(comprehensions.is_hoisted, own))


def _handed_over(function: ast.FunctionDef) -> set[ast.AST]:
    """The calls `outer.append(inner)` that come last in a run of statements which has every mention of `inner`."""
    found: set[ast.AST] = set()
    mentions = Counter(node.id for node in ast.walk(function) if isinstance(node, ast.Name))
    for block in [
        function.body,
        *(b for node in syntax.own_nodes(function.body) for b in syntax.blocks(node) if isinstance(node, ast.stmt)),
    ]:
        for end, statement in enumerate(block):
            call = statement.value if isinstance(statement, ast.Expr) else None
            if not isinstance(call, ast.Call) or (_addition(call.func) or "")[1:] != ("append",):
                continue
            if len(call.args) == 1 and isinstance(inner := call.args[0], ast.Name):
                uses = [s for s in block[: end + 1] for n in ast.walk(s) if getattr(n, "id", None) == inner.id]
                is_made_first = isinstance(uses[0], ast.Assign) and inner.id in syntax.bound(uses[:1])
                found.update([call] if is_made_first and len(uses) == mentions[inner.id] else [])
    return found


class _Uses(ast.NodeTransformer):
    def __init__(self, names: set[str], assigned: set[ast.expr], function: ast.FunctionDef) -> None:
        self.names, self.assigned = names, assigned
        self._returns_items, self._last_uses = comprehensions.is_hoisted(function), _last_uses(function)
        self._handed_over = _handed_over(function)

    def may_be_items(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            return isinstance(node.slice, ast.Slice) and self.may_be_items(node.value)
        if isinstance(node, ast.Name):
            return isinstance(node.ctx, ast.Load) and node.id in self.names
        if (inner := _reversed_list(node)) is not None:
            return self.may_be_items(inner)
        return isinstance(node, ast.Call) and comprehensions.is_hoisted(node)

    def visit(self, node: ast.AST) -> ast.AST:
        may_be_items, new = self.may_be_items(node), self._as_it_is(node)
        if node in self.assigned:
            return new if may_be_items else syntax.placed(syntax.runtime_call("Items", new), node)
        return syntax.placed(syntax.runtime_call("plain", new), node) if may_be_items else new

    def _as_it_is(self, node: ast.AST) -> ast.expr:
        """`node` with its parts converted. Its own value may be an `Items`."""
        inner = _reversed_list(node)
        if inner is not None and self.may_be_items(inner):
            return syntax.placed(syntax.runtime_call("backwards", self._as_it_is(inner)), node)
        if isinstance(node, ast.Call) and node.args and self.may_be_items(node.args[0]) and _is_consumer(node.func):
            items, *rest = node.args
            node.args = [self.visit(node.func), self._as_it_is(items), *map(self.visit, rest)]  # type: ignore[list-item]
            node.keywords = [*map(self.visit, node.keywords)]  # type: ignore[list-item]
            node.args.insert(0, syntax.placed(ast.Constant(items in self._last_uses), node))
            node.func = syntax.placed(syntax.runtime_call("consume").func, node)
            return node
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node in self._handed_over:
            both = node.func.value, node.args[0]
            if all(map(self.may_be_items, both)):
                node.args = [syntax.placed(syntax.runtime_call("item_for", *map(copy.copy, both)), node)]
                return node
        field = self._field_for_items(node)
        if field is None or not self.may_be_items(held := getattr(node, field)):
            return self.generic_visit(node)  # type: ignore[return-value]
        setattr(node, field, None)
        self.generic_visit(node)
        setattr(node, field, self._as_it_is(held))
        return node  # type: ignore[return-value]

    def _field_for_items(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and node.attr in (*_ADDING, "reverse"):
            return "value"
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Del):
            return "value"
        if isinstance(node, ast.Return) and self._returns_items:
            return "value"
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return "operand"
        return "test" if isinstance(node, (ast.If, ast.IfExp, ast.While)) else None


def _is_consumer(function: ast.expr) -> bool:
    return getattr(function, "attr", getattr(function, "id", None)) in _CONSUMERS


def assigned(nodes: Sequence[ast.AST], names: Collection[str]) -> set[str]:
    """`syntax.bound`, where `items += [x]` is no assignment."""
    own = list(syntax.own_nodes(nodes))
    additions = [node.target for node in own if isinstance(node, ast.AugAssign) and _addition(node)]
    stores = [node for node in own if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
    only_added = syntax.names(*additions) - {node.id for node in stores if node not in additions}
    return syntax.bound(nodes) - (only_added & set(names))


def growing(nodes: Sequence[ast.AST], names: Collection[str], readers: Sequence[ast.AST]) -> tuple[Growing, ...]:
    """The lists that `nodes` add to, with what `readers` read of them."""
    additions = {added for node in syntax.own_nodes(nodes) if (added := _addition(node)) and added[0] in names}
    grown = {name for name, _ in additions} - assigned(nodes, names)
    return tuple(_as_read(Growing(name, (name, "insert") in additions), readers) for name in sorted(grown))


def _as_read(items: Growing, readers: Sequence[ast.AST]) -> Growing:
    def is_it(node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == items.name

    depths, is_counted = [0], False
    for node in (node for reader in readers for node in ast.walk(reader)):
        if isinstance(node, ast.Subscript) and is_it(node.value) and (index := syntax.integer(node.slice)) is not None:
            depths.append(index + 1 if items.at_front else -index)
        elif (
            is_it(getattr(node, "test", None))
            or is_it(getattr(node, "operand", None))
            or (isinstance(node, ast.Call) and syntax.is_runtime_call(node, "truth") and is_it(node.args[0]))
        ):
            depths.append(1)
        elif isinstance(node, ast.Call) and syntax.is_runtime_call(node, "consume") and is_it(node.args[2]):
            is_counted = True
    return items._replace(lookback=max(depths), is_counted=is_counted)
