"""Every feature, through every interface.

Medians on small inputs, then on large ones. An empty cell is a call that the interface lacks.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from benchmarks.helpers import Bench, Figure, Stack
from benchmarks.interfaces import Cli, Http, Interface, Mcp, Python
from benchmarks.interfaces.plan_workload import PlanWorkload, ShopDatabase
from benchmarks.interfaces.request_workload import RequestWorkload
from benchmarks.interfaces.timer import FeatureTimer, Sizes
from benchmarks.interfaces.workload import SCOPE, Workload

_SMALL = Sizes(scope_records=20, value_bytes=100, item_count=10)
_LARGE = Sizes(scope_records=10_000, value_bytes=100_000, item_count=500)


def run(bench: Bench) -> Iterator[Figure]:
    for sizes in bench.select_size([_SMALL], [_SMALL, _LARGE]):
        arguments = bench.corpus, sizes, bench.select_size(1, 50)
        with bench.start_stack() as stack, _connect_interfaces(stack) as interfaces:
            # This one is first, since its reports and mention scans cover the whole tenant.
            yield from _time_features(RequestWorkload(stack, *arguments), interfaces)
            yield from _time_features(Workload(stack, *arguments), interfaces)
        # A connected store takes part in every forget, so it has its own stack.
        shop = ShopDatabase(bench.directory, sizes)
        with bench.start_stack(shop.settings) as stack, _connect_interfaces(stack) as interfaces:
            yield from _time_features(PlanWorkload(stack, *arguments, shop), interfaces)


@contextmanager
def _connect_interfaces(stack: Stack) -> Iterator[list[Interface]]:
    interfaces = [interface_class(stack, SCOPE) for interface_class in (Python, Cli, Http, Mcp)]
    with ExitStack() as connections:
        for interface in interfaces:
            connections.enter_context(interface.connect())
        yield interfaces


def _time_features(workload: FeatureTimer, interfaces: Sequence[Interface]) -> Iterator[Figure]:
    for name, time_feature in workload.get_features().items():
        for interface in interfaces:
            with suppress(NotImplementedError):
                yield Figure(name, time_feature(interface).median_ms, "ms", column=interface.name)
