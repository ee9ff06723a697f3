"""The layout of erasure plans."""

import itertools
import random
import re

import pytest

from efface.http.dashboard.plan_graph import build_plan_graph
from efface_stores.sql.plan import Join, Match, Plan, TablePlan


def make_plan(generator, table_count, parent_count):
    """Return a plan with further joins, which form cycles, and long names."""
    names = [f"table_{'x' * generator.randrange(40)}_{index}" for index in range(table_count)]
    tables = [TablePlan(names[0], "delete", matches=(Match("email", "email"),))]
    for index, name in enumerate(names[1:], 1):
        sources = [generator.choice(names[: min(index, parent_count)])]
        sources += generator.sample(names, generator.random() < 0.3)
        joins = tuple(Join(("parent_id",), source, ("id",)) for source in sources)
        tables.append(TablePlan(name, "delete", joins=joins))
    generator.shuffle(tables)
    return Plan((*tables, TablePlan("film", "ignore")))


def list_segments(path):
    x, y = map(float, re.match(r"M(\S+) ([0-9.]+)", path).groups())
    for next_x, next_y in re.findall(r"H([0-9.]+)V([0-9.]+)", path):
        yield (x, y), (x := float(next_x), y)
        yield (x, y), (x, y := float(next_y))


def intersects(node, start, end):
    (left, right), (top, bottom) = map(sorted, zip(start, end, strict=True))
    is_in_columns = left < node.x + node.width - 1 and right > node.x + 1
    return is_in_columns and top < node.y + node.height - 1 and bottom > node.y + 1


@pytest.mark.parametrize(("table_count", "parent_count"), [(1, 1), (40, 3), (40, 40)])
def test_every_table_and_edge_is_drawn_and_no_table_is_covered(table_count, parent_count):
    for seed in range(5):
        plan = make_plan(random.Random(seed), table_count, parent_count)
        graph = build_plan_graph(plan)
        pairs = {(edge.source_table, edge.target_table) for edge in plan.list_edges()}
        assert graph.ignored == ["film"]
        assert graph.outline.width <= 320
        assert graph.columns or parent_count > 3
        for layout in filter(None, (graph.columns, graph.outline)):
            assert len({node.table.name for node in layout.nodes}) == table_count
            assert layout.nodes[0].route == "found by email"
            assert len(layout.edges) == len(pairs)
            for node, other in itertools.combinations(layout.nodes, 2):
                corner = other.x + other.width, other.y + other.height
                assert not intersects(node, (other.x, other.y), corner)
            for edge in layout.edges:
                for start, end in list_segments(edge.path):
                    assert end[0] < layout.width
                    assert not any(intersects(node, start, end) for node in layout.nodes)


def test_tables_that_emit_ids_to_each_other_are_drawn_once():
    email, number = (Match("email", "email"),), (Match("id", "customer_id"),)
    tables = TablePlan("a", "delete", email, number), TablePlan("b", "delete", number, email)
    outline = build_plan_graph(Plan(tables)).outline
    assert [node.table.name for node in outline.nodes] == ["a", "b"]
    assert [edge.is_secondary for edge in outline.edges] == [False, True]
