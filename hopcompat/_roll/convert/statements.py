"""Turns the bodies of loops and `if`s into functions over the same variables, and hands those to the runtime."""

from __future__ import annotations

import ast
import threading
from collections.abc import Collection, Sequence

from hopcompat._roll.convert import comprehensions, jumps, lists, outline, reflection, subscripts, syntax, writes
from hopcompat._roll.sites import FLAG, Growing, Site, sites

_lock = threading.Lock()


def convert(function: ast.FunctionDef, filename: str, list_names: Collection[str], is_untraced: bool) -> None:
    """With `is_untraced`, an `if` outside all loops stays as it is."""
    declarations = [node for node in syntax.own_nodes(function.body) if isinstance(node, (ast.Global, ast.Nonlocal))]
    syntax.rewrite_blocks(function.body, _without_declarations)
    function.body[:0] = declarations
    converter = _Converter(function, filename, list_names, is_untraced)
    syntax.rewrite_blocks(function.body, converter.statement)
    # An annotation makes a variable the function's own, without giving it a value.
    own = converter.shared - syntax.declared(declarations, ast.Nonlocal) - converter.globals
    local = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in sorted(own)]
    function.body[:0] = [syntax.placed(node, function) for node in local]


def leave(function: ast.FunctionDef, filename: str, cause: str) -> None:
    """The function keeps its loops, and a long one reports `cause`."""

    def reporting(node: ast.stmt) -> list[ast.stmt]:
        if not isinstance(node, syntax.LOOPS):
            return [node]
        kind = "for" if isinstance(node, ast.For) else "while"
        return _reporting(node, _registered(Site(kind, f"{filename}:{node.lineno}", obstacle=cause, is_quiet=True)))

    syntax.rewrite_blocks(function.body, reporting)


def _registered(site: Site) -> ast.Constant:
    with _lock:
        sites.append(site)
        return ast.Constant(len(sites) - 1)


def _reporting(node: ast.For | ast.While, number: ast.Constant) -> list[ast.stmt]:
    if isinstance(node, ast.For):
        node.iter = syntax.placed(syntax.runtime_call("unconverted", number, node.iter), node)
        return [node]
    trips = syntax.fresh("trips")
    tests = [syntax.runtime_call("counts", syntax.load(trips)), syntax.runtime_call("unconverted", number, node.test)]
    node.test = syntax.placed(ast.BoolOp(ast.And(), [*tests]), node)
    return [syntax.assign(trips, syntax.runtime_call("unconverted_trips", number), node), node]


def _without_declarations(node: ast.stmt) -> list[ast.stmt]:
    """Python wants them before a variable's first use, and allows no annotation on a `nonlocal` one."""
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value is not None:
        return [ast.copy_location(ast.Assign([node.target], node.value), node)]
    is_bare = isinstance(node, ast.AnnAssign) and node.value is None
    return [ast.copy_location(ast.Pass(), node) if is_bare or isinstance(node, (ast.Global, ast.Nonlocal)) else node]


class _Converter:
    def __init__(
        self, function: ast.FunctionDef, filename: str, list_names: Collection[str], is_untraced: bool
    ) -> None:
        self._function, self._filename, self._list_names = function, filename, list_names
        self.globals = syntax.declared(function.body, ast.Global)
        self.shared: set[str] = set()  # the variables that the new functions assign
        self._lowered = jumps.lower(function)
        self._items = {shape.item for shape in self._lowered.loops.values()}
        self._nonlocals = {name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names}
        self._found: dict[ast.stmt, subscripts.Found] = {}
        syntax.rewrite_blocks(function.body, self._with_rows)
        self._live = outline.live_variables(function)
        nodes = list(syntax.own_nodes(function.body))
        late = (*syntax.SCOPES, ast.GeneratorExp)
        closures = [node for node in nodes if isinstance(node, late) and not comprehensions.is_hoisted(node)]
        self._closures = [node for node in closures if node not in reflection.readers(nodes)]
        ifs = [node for node in nodes if node in self._lowered.ifs and not jumps.leaves([node])]
        if is_untraced:
            inside = {node for loop in self._lowered.loops for node in ast.walk(loop)}
            ifs = [node for node in ifs if node in inside]
        self._sites = {node: self._site(node) for node in (*self._lowered.loops, *ifs)}

    def _with_rows(self, node: ast.stmt) -> list[ast.stmt]:
        if not isinstance(node, ast.For) or (shape := self._lowered.loops[node]).obstacle:
            return [node]
        changing = syntax.bound(node.body[1:]) | self._nonlocals | self.globals
        self._found[node] = found = subscripts.redirect(node.body, changing, may_break=shape.going is not None)
        empty = [
            syntax.assign(name, syntax.runtime_call("Items", ast.List([], ast.Load())), node)
            for name in found.collectors
        ]
        return [*empty, node]

    def _site(self, node: ast.stmt) -> Site:
        inside = [statement for block in syntax.blocks(node) for statement in block]
        assigned = lists.assigned(inside, self._list_names) - self.globals - self._items
        # A function that is defined elsewhere may be called at any time.
        own = set(syntax.own_nodes(inside))
        always = self._nonlocals | syntax.read(closure for closure in self._closures if closure not in own)
        after = self._live[node].after | always
        loops = [loop for loop in self._lowered.loops if node in ast.walk(loop)]
        site = Site(
            "if",
            f"{self._filename}:{node.lineno}",
            assigned=tuple(sorted(assigned)),
            carried=tuple(sorted(assigned & after)),
            read_after=after,
            lists=lists.growing(inside, self._list_names, loops),
            breaks=frozenset(name for name in assigned if name.startswith(f"{FLAG}_break")),
        )
        if (shape := self._lowered.loops.get(node)) is not None:
            is_comprehension = comprehensions.is_hoisted(self._function)
            site.kind = "comprehension" if is_comprehension else "for" if isinstance(node, ast.For) else "while"
            site.carried = tuple(sorted(assigned & (after | self._live[node].before | {shape.going})))
            site.going, site.obstacle = shape.going, shape.obstacle
            site.breaks = frozenset([shape.broke] if shape.broke else [])
            site.latches = _latches(inside, set(site.carried) - always)
            site.deleted = frozenset(syntax.names(*[other for other in own if isinstance(other, ast.Delete)]))
            afterwards = writes.Afterwards(self._function, node)
            site.written_later, site.changed_later = afterwards.written, afterwards.changed
            site.writes_others_later, site.with_other_names = afterwards.writes_others, afterwards.with_other_names
            site.escaping = afterwards.escaping
        if (found := self._found.get(node)) is not None:
            site.subscripts = tuple(found.subscripts)
            site.lists += tuple(map(Growing, found.collectors))
        if isinstance(node, ast.If):
            site.raises = _raised(node.body), _raised(node.orelse)
        return site

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        if (site := self._sites.get(node)) is None:
            return [node]
        number = _registered(site)
        if site.obstacle and isinstance(node, syntax.LOOPS):
            return _reporting(node, number)
        if isinstance(node, ast.If):
            sides = [self._definition("side", [], block, site, node) for block in (node.body, node.orelse)]
            call = syntax.runtime_call("branch", number, node.test, *[syntax.load(side.name) for side in sides])
            return [*sides, syntax.placed(ast.Expr(call), node)]
        assert isinstance(node, syntax.LOOPS)
        return self._loop(node, site, number)

    def _loop(self, node: ast.For | ast.While, site: Site, number: ast.expr) -> list[ast.stmt]:
        if isinstance(node, ast.While):
            trip = self._definition("trip", [syntax.fresh("item"), syntax.fresh("rows")], node.body, site, node)
            return [trip, syntax.placed(ast.Expr(syntax.runtime_call("repeat", number, syntax.load(trip.name))), node)]
        found = self._found[node]
        trip = self._definition("trip", [node.target.id, found.rows], node.body, site, node)  # type: ignore[attr-defined]
        finders = ast.Tuple(found.finders, ast.Load())
        call = syntax.runtime_call("iterate", number, node.iter, syntax.load(trip.name), finders)
        return [trip, syntax.placed(ast.Expr(call), node)]

    def _definition(
        self, stem: str, parameters: Sequence[str], body: list[ast.stmt], site: Site, like: ast.stmt
    ) -> ast.FunctionDef:
        self.shared |= (shared := {*site.assigned, *(items.name for items in site.lists)})
        declarations: list[ast.stmt] = [ast.Nonlocal(sorted(shared))] if shared else []
        declarations += [ast.Global(sorted(self.globals))] if self.globals else []
        return syntax.function(syntax.fresh(stem), parameters, [*declarations, *body], like)


def _latches(body: list[ast.stmt], names: set[str]) -> tuple[tuple[str, bool], ...]:
    nodes = list(syntax.own_nodes(body))
    literals = {
        target: node.value.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and type(node.value.value) is bool
        for target in node.targets
    }
    tests = [node.args[0] for node in nodes if isinstance(node, ast.Call) and syntax.is_runtime_call(node, "truth")]
    values = {name: set[object]() for name in names & syntax.names(*tests)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in values and not isinstance(node.ctx, ast.Load):
            values[node.id].add(literals.get(node))
    found = {name: value for name in sorted(values) for value in (True, False) if values[name] == {value}}
    return tuple((name, value) for name, value in found.items() if not name.startswith("__"))


def _raised(block: list[ast.stmt]) -> str | None:
    return ast.unparse(block[-1]) if block and isinstance(block[-1], ast.Raise) else None
