"""The geometry of an erasure plan's graph, in pixels.

Each table hangs from the first edge that reaches it in a breadth-first search, which gives a
forest with no crossings. The remaining edges are drawn dashed.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from efface_stores.sql.plan import Plan, PlanEdge, TablePlan

NODE_HEIGHT = 44
_ROW_HEIGHT = 54
_GAP_Y = (NODE_HEIGHT + _ROW_HEIGHT) / 2
_MARGIN = 2.0
_COLUMN_WIDTH, _COLUMN_GAP, _MAX_COLUMNS = 216, 44, 4
_OUTLINE_WIDTH, _MAX_INDENT, _MAX_TOTAL_INDENT = 292, 22, 110
_ARC_WIDTH = 22
_NAME_CHARACTER_WIDTH, _ROUTE_CHARACTER_WIDTH = 7.6, 6.2
_TEXT_PADDING, _ACTION_WIDTH = 20, 44
_ARROWHEADS = {1: "l-5 -3v6z", -1: "l5 -3v6z", 0: "l-3 5h6z"}
"""By the sign of an edge's last horizontal step. With none, the edge ends upwards."""


class Node(NamedTuple):
    table: TablePlan
    x: float
    y: float
    width: float
    route: str
    """How the table is reached, in a few words."""
    height: float = NODE_HEIGHT

    @property
    def short_name(self) -> str:
        available = self.width - _TEXT_PADDING
        return _shorten_text(self.table.name, int(available / _NAME_CHARACTER_WIDTH))

    @property
    def short_route(self) -> str:
        available = self.width - _TEXT_PADDING - _ACTION_WIDTH
        return _shorten_text(self.route, int(available / _ROUTE_CHARACTER_WIDTH))

    @property
    def center_y(self) -> float:
        return self.y + NODE_HEIGHT / 2


class Edge(NamedTuple):
    path: str
    arrow: str
    """SVG path data, as is `path`."""
    is_secondary: bool


class Layout(NamedTuple):
    width: float
    height: float
    nodes: list[Node]
    edges: list[Edge]


@dataclass(frozen=True)
class PlanGraph:
    columns: Layout | None
    """Left to right, for a wide screen. None if the plan has too many levels."""
    outline: Layout
    """One indented row for each table, for a phone."""
    routes: dict[str, list[str]]
    """Every way in which each table is reached, by name."""
    ignored: list[str]


class _Vertex(NamedTuple):
    table: TablePlan
    depth: int
    edge: PlanEdge | None
    """The edge from its parent."""


def build_plan_graph(plan: Plan) -> PlanGraph:
    tables = [table for table in plan.tables if table.action != "ignore"]
    edges = plan.list_edges()
    vertices = _build_forest(tables, edges)
    pairs = dict.fromkeys((edge.source_table, edge.target_table) for edge in edges)
    routes = {
        table.name: [f"{match.column} holds the {match.id_type}" for match in table.matches]
        or [f"{emit.column} holds the {emit.id_type}" for emit in table.emits if not table.joins]
        for table in tables
    }
    for edge in edges:
        if edge.id_type is None:
            source = f"{edge.source_table}.{', '.join(edge.source_columns)}"
            routes[edge.target_table].append(f"{', '.join(edge.target_columns)} equals {source}")
    fits_columns = all(vertex.depth < _MAX_COLUMNS for vertex in vertices)
    return PlanGraph(
        _lay_out_columns(vertices, list(pairs)) if fits_columns else None,
        _lay_out_outline(vertices, list(pairs)),
        routes,
        [table.name for table in plan.tables if table.action == "ignore"],
    )


def _build_forest(tables: list[TablePlan], edges: list[PlanEdge]) -> list[_Vertex]:
    """Return each of `tables` once, in depth-first order."""
    by_name = {table.name: table for table in tables}
    outgoing = defaultdict[str, list[PlanEdge]](list)
    for edge in edges:
        outgoing[edge.source_table].append(edge)
    targets = {edge.target_table for edge in edges if edge.source_table != edge.target_table}
    vertices: dict[str, _Vertex] = {}
    children = defaultdict[str | None, list[_Vertex]](list)
    # In a cycle every table is a target, so prefer one that has an id of the person.
    for root in sorted(tables, key=lambda t: (t.name in targets, not t.emits, not t.matches)):
        if root.name in vertices:
            continue
        vertices[root.name] = _Vertex(root, 0, None)
        children[None].append(vertices[root.name])
        queue = deque([root.name])
        while queue:
            parent = queue.popleft()
            for edge in outgoing[parent]:
                if (name := edge.target_table) not in vertices:
                    vertices[name] = _Vertex(by_name[name], vertices[parent].depth + 1, edge)
                    children[parent].append(vertices[name])
                    queue.append(name)
    ordered, stack = [], children[None][::-1]
    while stack:
        ordered.append(vertex := stack.pop())
        stack += reversed(children[vertex.table.name])
    return ordered


def _lay_out_columns(vertices: list[_Vertex], pairs: list[tuple[str, str]]) -> Layout:
    """A table shares the row of its parent if it is the first child."""
    nodes, row, previous_depth = [], -1, _MAX_COLUMNS
    for vertex in vertices:
        row, previous_depth = row + (vertex.depth <= previous_depth), vertex.depth
        x = vertex.depth * (_COLUMN_WIDTH + _COLUMN_GAP)
        nodes.append(_make_node(vertex, x, row, _COLUMN_WIDTH))
    edges = []
    for source, target, is_secondary in _pair_nodes(vertices, nodes, pairs):
        start_x, bend_x = source.x + source.width, target.x - _COLUMN_GAP / 2
        # A secondary edge runs between rows and between columns, so that no table covers it.
        if not is_secondary:
            points = [
                (start_x, source.center_y),
                (bend_x, target.center_y),
                (target.x, target.center_y),
            ]
        elif source.x < target.x:
            end_y = target.center_y + 11
            points = [(start_x - 14, source.y + NODE_HEIGHT), (start_x - 14, source.y + _GAP_Y)]
            points += [(bend_x + 8, end_y), (target.x, end_y)]
        else:
            end_x = target.x + target.width - 28
            points = [(start_x, source.center_y + 11), (start_x + 10, target.y + _GAP_Y)]
            points += [(end_x, target.y + _GAP_Y), (end_x, target.y + NODE_HEIGHT)]
        edges.append(_make_edge(points, is_secondary))
    return _make_layout(nodes, edges)


def _lay_out_outline(vertices: list[_Vertex], pairs: list[tuple[str, str]]) -> Layout:
    """Tree edges are on the left of the tables, and the others on their right."""
    indent = min(_MAX_INDENT, _MAX_TOTAL_INDENT / max(1, *(vertex.depth for vertex in vertices)))
    nodes = [
        _make_node(vertex, vertex.depth * indent, row, _OUTLINE_WIDTH - vertex.depth * indent)
        for row, vertex in enumerate(vertices)
    ]
    edges, lane = [], 0
    for source, target, is_secondary in _pair_nodes(vertices, nodes, pairs):
        if is_secondary:
            lane = (lane + 1) % 3
            x, end_y = _MARGIN + _OUTLINE_WIDTH, target.center_y - 8
            points = [(x, source.center_y + 8), (x + 10 + 5 * lane, end_y), (x, end_y)]
        else:
            x, end_y = source.x + indent / 3, target.center_y
            points = [(x, source.y + NODE_HEIGHT), (x, end_y), (target.x, end_y)]
        edges.append(_make_edge(points, is_secondary))
    return _make_layout(nodes, edges)


def _make_edge(points: list[tuple[float, float]], is_secondary: bool) -> Edge:
    """Connect each of `points` to the next, first horizontally and then vertically."""
    (start_x, start_y), (previous_x, _), (end_x, end_y) = points[0], *points[-2:]
    path = f"M{start_x:g} {start_y:g}" + "".join(f"H{x:g}V{y:g}" for x, y in points[1:])
    head = _ARROWHEADS[(end_x > previous_x) - (end_x < previous_x)]
    return Edge(path, f"M{end_x:g} {end_y:g}{head}", is_secondary)


def _pair_nodes(
    vertices: list[_Vertex], nodes: list[Node], pairs: list[tuple[str, str]]
) -> list[tuple[Node, Node, bool]]:
    """Return each edge's source and target, and whether it is outside the forest."""
    by_name = {node.table.name: node for node in nodes}
    tree_pairs = {(v.edge.source_table, v.table.name) for v in vertices if v.edge}
    return [
        (by_name[source], by_name[target], (source, target) not in tree_pairs)
        for source, target in pairs
    ]


def _make_node(vertex: _Vertex, x: float, row: int, width: float) -> Node:
    if vertex.edge:
        route = f"via {', '.join(vertex.edge.target_columns)}"
    else:
        lookups = vertex.table.matches or vertex.table.emits
        route = f"found by {', '.join(dict.fromkeys(lookup.id_type for lookup in lookups))}"
    return Node(vertex.table, round(_MARGIN + x, 1), _MARGIN + row * _ROW_HEIGHT, width, route)


def _make_layout(nodes: list[Node], edges: list[Edge]) -> Layout:
    width = max(node.x + node.width for node in nodes) + _ARC_WIDTH
    return Layout(round(width), max(node.y for node in nodes) + _ROW_HEIGHT, nodes, edges)


def _shorten_text(text: str, max_length: int) -> str:
    """Omit the middle: the names of related tables often share their start."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
