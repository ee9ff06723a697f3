"""Rules for the results of writes and reads."""

from chaos.checker.model import CLOCK_TOLERANCE_SECONDS
from chaos.history import NotFound, Write


def check_all(model):
    yield from _check_writes(model)
    for result in model.read_results:
        for version, generation in result.versions:
            if kind := _check_found_version(model, version, generation, result):
                yield kind, (result.operation, result.start, model.writes.get(version, version))
    for result in model.events[NotFound]:
        if kind := _check_not_found(model, result):
            yield kind, result


def _check_writes(model):
    for write in model.events[Write]:
        is_fenced = model.fence_times.get_earliest(write.selectors) < write.start
        if write.version in model.commit_times and is_fenced:
            yield "write accepted after its forget", write
        request_time = model.request_times.get_earliest(write.selectors)
        if write.outcome == "forgotten" and request_time > write.end:
            yield "write refused without a forget", write
        if write.outcome == "invalid" and not any(
            model.may_be_rolled_back(model.writes[source], write.end) for source in write.sources
        ):
            yield "valid write refused", write
    versions_by_generation = {}
    for version, generation in model.generations.items():
        if versions_by_generation.setdefault(generation, version) != version:
            yield "generation used twice", (version, versions_by_generation[generation])


def _check_found_version(model, version, generation, result):
    write = model.writes.get(version)
    if not write or not write.may_commit or write.start > result.end:
        return "found but never written"
    if generation not in (None, model.generations.get(version)):
        return "write applied twice"
    if model.fence_times.get_earliest(write.selectors) < result.start:
        return "found after its forget"
    if model.is_rolled_back(write, result.start):
        return "found after its rollback"
    if not result.are_live:
        return None
    commit_time = model.commit_times[version]
    if write.ttl is not None and commit_time + write.ttl + CLOCK_TOLERANCE_SECONDS < result.start:
        return "found after its expiry"
    deletes = model.deletes_by_address[version.address]
    if any(commit_time < delete.start and model.is_applied(delete, result) for delete in deletes):
        return "found after its delete"
    if model.is_overwritten(write, result):
        return "write lost"
    return None


def _check_not_found(model, result):
    selectors = result.address.selectors
    if result.is_forgotten:
        is_requested = model.request_times.get_earliest(selectors) <= result.end
        return None if is_requested else "erased without a forget"
    if model.fence_times.get_earliest(selectors) < result.start:
        return "forget lost"
    return None if model.may_be_empty(result.address, result) else "write lost"
