"""Earliest times by key, and their propagation through aliases."""

import heapq
import math
from collections import defaultdict


class EarliestTimes(dict):
    def record_time(self, key, time):
        self[key] = min(time, self.get(key, math.inf))

    def get_earliest(self, keys):
        """Return the earliest time of any of `keys`, or infinity if none has one."""
        return min((self.get(key, math.inf) for key in keys), default=math.inf)


class AliasGraph:
    def __init__(self, links):
        """`links` yields a pair of selectors and the time at which they were linked."""
        self._edges = defaultdict(list)
        for (first, second), time in links:
            self._edges[first].append((second, time))
            self._edges[second].append((first, time))

    def propagate_times(self, times):
        """Extend `times` to aliases. An event reaches one when it and every link have happened."""
        propagated = EarliestTimes(times)
        queue = sorted((time, key) for key, time in times.items() if key in self._edges)
        while queue:
            time, selector = heapq.heappop(queue)
            for alias, link_time in self._edges[selector]:
                if (alias_time := max(time, link_time)) < propagated.get(alias, math.inf):
                    propagated[alias] = alias_time
                    heapq.heappush(queue, (alias_time, alias))
        return propagated

    def get_group(self, selector):
        """Return `selector` and all selectors that are ever linked to it."""
        return self.propagate_times({selector: 0}).keys()
