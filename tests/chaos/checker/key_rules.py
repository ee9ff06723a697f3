"""Rules for record keys, which hold in every keyring instance."""

import math
from collections import defaultdict
from functools import cache

from chaos.history import Fault, KeyringContents


def check_all(model):
    writes = {
        generation: model.writes[version]
        for version, generation in model.generations.items()
        if version in model.writes
    }
    yield from _check_destroyed_keys(model, writes)
    yield from _check_remaining_keys(model, writes)


def _check_destroyed_keys(model, writes):
    """Overwritten, deleted and rolled-back records keep their keys for longer than a run lasts."""
    for contents in model.events[KeyringContents]:
        for write in filter(None, map(writes.get, contents.destroyed)):
            if model.get_earliest_erasure_time(write) > contents.end:
                yield "live key destroyed", (contents.instance, contents.start, write)


def _check_remaining_keys(model, writes):
    @cache
    def get_deadline(epoch, generation):
        # A write that a restore removed is unknown to the registry, so no forget reaches its key.
        write = writes.get(generation)
        time = model.restores[epoch - 1].end if epoch else -math.inf
        if not write or model.may_be_rolled_back(write, time):
            return math.inf
        return model.scrubbed[epoch].get_completion_time(write.selectors)

    rollbacks = [fault for fault in model.events[Fault] if fault.kind == "roll back keyring"]
    derivable_by_instance, reported = defaultdict(set), defaultdict(set)
    for contents in model.events[KeyringContents]:
        derivable = derivable_by_instance[contents.instance]
        derivable.difference_update(contents.removed)
        derivable.update(contents.added)
        # Such a fault ends when the worker has finished a later scrub.
        is_rolled_back = any(
            fault.target == contents.instance
            and fault.start < contents.end
            and contents.start < fault.end
            for fault in rollbacks
        )
        if (epoch := model.get_epoch(contents)) is None or is_rolled_back:
            continue
        for generation in derivable - reported[contents.instance]:
            if get_deadline(epoch, generation) < contents.start:
                reported[contents.instance].add(generation)
                evidence = contents.instance, contents.start, writes[generation]
                yield "key left after a scrub", evidence
    if model.final_state:
        yield from _check_surviving_keys(model, derivable_by_instance)


def _check_surviving_keys(model, derivable_by_instance):
    """It is also the positive control of the scan for seeds."""
    if not derivable_by_instance:
        yield "no keyring was inspected", ""
    for write in model.get_surviving_writes():
        for instance, derivable in derivable_by_instance.items():
            if model.generations[write.version] not in derivable:
                yield "surviving record missing from a keyring", (instance, write)
