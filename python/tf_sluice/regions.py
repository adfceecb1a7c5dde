"""Finds the nesting of loops and conditionals in a GraphDef, looking through function calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tf_sluice.ir.constructs import CASE_OPS, CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.outline import Region

NodeDef = Any
Facts = list[tuple[str, str]]

MAX_REGIONS = 100_000
"""Functions that call each other repeatedly can describe an exponential number of regions."""


def functions_of(node: NodeDef) -> list[tuple[str, str]]:
    """The role and name of each function that a node's attributes name. A body comes first."""
    if node.op in CASE_OPS:
        return [(f"branch {k}", f.name) for k, f in enumerate(node.attr["branches"].list.func)]
    if node.op in CONSTRUCT_OPS:
        roles = ("body", "cond") if node.op in LOOP_OPS else ("then_branch", "else_branch")
        return [(role.replace("_", " "), node.attr[role].func.name) for role in roles]
    values = [node.attr[key] for key in sorted(node.attr)]
    return [("", f.name) for value in values for f in (value.func, *value.list.func) if f.name]


def find_regions(
    graph_def: Any,
    describe: Callable[[NodeDef, Sequence[NodeDef]], Facts],
    entry_points: Iterable[str] = (),
) -> list[Region]:
    """The outermost constructs of a graph, each holding those inside it.

    Args:
      graph_def: a graph with functional control flow, stock or Sluice's.
      describe: gives the facts of a construct from its node and the calls and constructs around
        it, outermost first.
      entry_points: functions that a user may call. Each that nothing else calls gets a region.
    """
    library = {f.signature.name: f.node_def for f in graph_def.library.function}
    callers = _callers(library | {"": graph_def.node})
    holders = _holders_of_constructs(callers)

    def relevant(nodes: Sequence[NodeDef]) -> Iterator[NodeDef]:
        for node in nodes:
            if node.op in CONSTRUCT_OPS or any(name in holders for name in _callees(node)):
                yield node

    root, count = Region(""), 0
    functions = {
        name: Region(f"function {name}")
        for name in entry_points
        if name in holders and name not in callers
    }
    starts = [(graph_def.node, root), *((library[name], functions[name]) for name in functions)]
    pending: list[Any] = [
        (node, parent, (), frozenset()) for nodes, parent in starts for node in relevant(nodes)
    ][::-1]
    while pending:
        node, parent, around, entered = pending.pop()
        if (count := count + 1) > MAX_REGIONS:
            raise ValueError(f"The graph has more than {MAX_REGIONS:,} loops, branches and calls.")
        if node.op in CONSTRUCT_OPS:
            kind = "loop" if node.op in LOOP_OPS else "cond"
            parent.children.append(Region(f"{kind} {node.name}", kind, describe(node, around)))
            parent = parent.children[-1]
        inside = []
        for role, name in [*functions_of(node), ("", node.op)]:
            if name not in holders or name in entered:
                continue
            holder = parent
            if role not in ("", "body"):
                parent.children.append(holder := Region("predicate" if role == "cond" else role))
            site = (holder, (*around, node), entered | {name})
            inside += [(inner, *site) for inner in relevant(library[name])]
        pending += reversed(inside)
    return [*root.children, *functions.values()]


def _callees(node: NodeDef) -> list[str]:
    return [node.op, *(name for _, name in functions_of(node))]


def _callers(library: dict[str, Sequence[NodeDef]]) -> dict[str, set[str]]:
    """For each op and function, the functions that use it."""
    callers: dict[str, set[str]] = {}
    for name, nodes in library.items():
        for callee in {callee for node in nodes for callee in _callees(node)}:
            callers.setdefault(callee, set()).add(name)
    return callers


def _holders_of_constructs(callers: dict[str, set[str]]) -> set[str]:
    """The functions from which a construct can be reached."""
    holders: set[str] = set()
    pending = list(CONSTRUCT_OPS)
    while pending:
        found = callers.get(pending.pop(), set()) - holders
        holders |= found
        pending += found
    return holders - {""}
