import asyncio
import inspect
import threading

import pytest

import efface
from efface_registry.db.pool import Database


def get_public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("async_methods", "blocking"),
    [(efface.AsyncClient, efface.Client), (efface.AsyncBatch, efface.Batch)],
)
def test_every_public_method_has_an_async_counterpart_with_its_signature(async_methods, blocking):
    assert get_public_names(async_methods) == get_public_names(blocking)
    for name in get_public_names(blocking) - {"for_tenant"}:
        async_method, method = getattr(async_methods, name), getattr(blocking, name)
        assert async_method.__wrapped__ is method, name
        async_parameters = inspect.signature(async_method, follow_wrapped=False).parameters
        assert (
            "options" in async_parameters
            or async_parameters.keys() == inspect.signature(method).parameters.keys()
        ), name
        iterates = str(inspect.signature(method).return_annotation).startswith(
            "collections.abc.Iterator"
        )
        is_async = inspect.isasyncgenfunction if iterates else inspect.iscoroutinefunction
        assert is_async(async_method), name


def test_a_whole_life_cycle_runs_without_a_query_on_the_event_loop(stack, mem, monkeypatch):
    threads, connection = set(), Database.connection

    def record_thread(database):
        threads.add(threading.current_thread())
        return connection(database)

    async def main():
        async with efface.connect_async(stack.home, mem.tenant) as memory:
            rows = [{"scope": "user:ana", "key": f"k{n}", "value": f"tea {n}"} for n in range(250)]
            assert (await memory.write_many(rows)).written == 250
            await memory.write("user:bo", "drink", "coffee")
            assert [record.key async for record in memory.records("user:ana")] == [
                row["key"] for row in rows
            ]
            assert {scope async for scope in memory.scopes()} == {"user:ana", "user:bo"}
            await memory.sync()
            assert [hit.key for hit in await memory.search("user:bo", "coffee")] == ["drink"]

            first = await memory.forget_subject("ana")
            assert first.has_reached("erased")
            assert (first.records, first.replayed) == (250, False)
            assert (await memory.forget_subject("ana")).replayed
            assert (await memory.receipt(first.id, "scrubbed")).status == "scrubbed"
            with pytest.raises(efface.MemoryForgotten):
                await memory.read("user:ana", "k0")

            batch = await memory.forget_subjects(["bo", "cy"])
            assert len(batch) == 2
            assert [outcome.row async for outcome in (await memory.batch(batch.id)).outcomes()] == [
                1,
                2,
            ]
            assert [
                (receipt.records, receipt.has_reached("erased")) async for receipt in batch
            ] == [
                (1, True),
                (0, True),
            ]

    monkeypatch.setattr(Database, "connection", record_thread)
    asyncio.run(main())
    assert threads
    assert threading.current_thread() not in threads


def test_a_tenant_without_data_is_refused_unless_it_is_declared_new(stack, mem):
    async def main():
        async with efface.connect_async(stack.home, f"{mem.tenant}-a") as client:
            with pytest.raises(efface.InvalidInput, match="tenant"):
                await client.forget_subject("ana")
        async with efface.connect_async(stack.home, f"{mem.tenant}-a", new_tenant=True) as client:
            assert (await client.forget_subject("ana")).records == 0
            with pytest.raises(efface.InvalidInput, match="tenant"):
                await client.for_tenant(f"{mem.tenant}-b").forget_subject("ana")
            new_client = client.for_tenant(f"{mem.tenant}-b", new_tenant=True)
            assert (await new_client.forget_subject("ana")).records == 0

    mem.write("user:ana", "diet", "vegan")
    asyncio.run(main())
    assert mem.read("user:ana", "diet").value == "vegan"


def test_release_and_link_wait_for_the_requests_that_they_open(mem):
    async def main():
        memory = efface.AsyncClient(mem)
        await memory.write("user:ana", "k", "v")
        await memory.write("user:ana2", "k", "v")
        await memory.hold("ana", reason="case-1")
        assert (await memory.forget_subject("ana")).status == "held"
        assert (await memory.release("ana", reason="case-1")).has_reached("erased")
        assert await memory.link("bo", "bo2") is None
        assert (await memory.link("ana", "ana2", confirm=True)).has_reached("erased")

    asyncio.run(main())


@pytest.mark.parametrize("options", [{"wait": "gone"}, {"wait": None}, {"timeout": -1}])
def test_a_bad_wait_is_refused_before_anything_is_forgotten(mem, options):
    mem.write("user:ana", "k", "v")
    with pytest.raises(efface.InvalidInput):
        asyncio.run(efface.AsyncClient(mem).forget_subject("ana", **options))
    assert mem.read("user:ana", "k").value == "v"


def test_a_batch_reports_progress_while_it_waits(stack, mem):
    async def main():
        progress_queue = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def on_progress(*progress):
            loop.call_soon_threadsafe(progress_queue.put_nowait, progress)

        with stack.pause_processes("inverted_index"):
            batch = await efface.AsyncClient(mem).forget_subjects(["ana", "bo"], wait="fenced")
            waiting = asyncio.create_task(batch.wait(on_progress=on_progress))
            async with asyncio.timeout(60):
                while await progress_queue.get() != ("erased", 0):
                    pass
            assert not waiting.done()
        await waiting
        assert [receipt.has_reached("erased") async for receipt in batch] == [True, True]

    asyncio.run(main())


def test_a_thousand_waiters_hold_no_threads_and_reads_go_on(stack, mem):
    memory = efface.AsyncClient(mem)
    mem.write("user:ana", "k", "v")
    mem.write("user:bo", "k", "still here")
    mem.sync()

    async def main():
        before = threading.active_count()
        with stack.pause_processes("inverted_index"):
            with pytest.raises(efface.CascadeIncomplete, match="inverted_index") as late_result:
                await memory.forget_subject("ana", timeout=0.05)
            with pytest.raises(efface.CascadeIncomplete, match="inverted_index"):
                await memory.forget_subjects(["ana"], timeout=0.05)
            waiters = [
                asyncio.create_task(
                    memory.receipt(late_result.value.receipt.id, "erased", timeout=None)
                )
                for _ in range(1000)
            ]
            async with asyncio.timeout(60):
                while len(memory._executors.poller._waits) < 1000:
                    assert [waiter.result() for waiter in waiters if waiter.done()] == []
                    await asyncio.sleep(0.01)
                assert (await memory.read("user:bo", "k")).value == "still here"
            assert threading.active_count() <= before + 17
            assert not any(waiter.done() for waiter in waiters)
            waiters.pop().cancel()
        assert all(receipt.has_reached("erased") for receipt in await asyncio.gather(*waiters))
        assert not memory._executors.poller._waits

    asyncio.run(main())
