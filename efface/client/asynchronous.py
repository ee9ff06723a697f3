"""The client for asyncio. Each method is the blocking client's own, run off the event loop."""

import asyncio
import inspect
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from functools import partial, wraps
from typing import Any, Concatenate, Self

from efface.client import Client, connect
from efface.client.batch_handle import Batch, OnProgress
from efface.client.session import DEFAULT_TIMEOUT, check_timeout
from efface.client.threads import Executors, get_executors, iterate_in_executor, run_in_executor
from efface.client.waiting import StageWait, check_stage, is_reached_or_held
from efface_registry.errors import CascadeIncomplete
from efface_registry.models import BatchSummary, Receipt, RowOutcome, RowResult, Stage

_INLINE_WAIT_SECONDS = 0.05

type Blocking[**P, R] = Callable[Concatenate[Client, P], R]
type Awaited[**P, R] = Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, R]]


def _copy_signature[F](method: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that copies `method`'s name, docstring and signature."""
    decorate: Any = wraps(method)
    return decorate  # type: ignore[no-any-return]


def _wrap_call[**P, R](method: Blocking[P, R], executor_name: str = "general") -> Awaited[P, R]:
    @_copy_signature(method)
    async def call(self: AsyncClient, /, *arguments: P.args, **options: P.kwargs) -> R:
        return await run_in_executor(
            getattr(self._executors, executor_name), method, self.blocking, *arguments, **options
        )

    return call


def _wrap_iterator[**P, T](
    method: Blocking[P, Iterator[T]],
) -> Callable[Concatenate[AsyncClient, P], AsyncIterator[T]]:
    @_copy_signature(method)
    async def call(
        self: AsyncClient, /, *arguments: P.args, **options: P.kwargs
    ) -> AsyncIterator[T]:
        items = await _wrap_call(method)(self, *arguments, **options)
        async for item in iterate_in_executor(self._executors.general, items):
            yield item

    return call


def _wrap_batch_call[**P](method: Blocking[P, Batch]) -> Awaited[P, AsyncBatch]:
    @_copy_signature(method)
    async def call(self: AsyncClient, /, *arguments: P.args, **options: P.kwargs) -> AsyncBatch:
        return AsyncBatch(self, await _wrap_call(method)(self, *arguments, **options))

    return call


def _wrap_waiting_call[**P, R, S](
    method: Blocking[P, R],
    await_stage: Callable[[AsyncClient, R, Stage, float], Awaitable[S]],
    executor_name: str = "erasures",
) -> Awaited[P, S]:
    """Run `method`, which takes `wait` and `timeout`, until it is fenced. Then call `await_stage`.

    Most forgets finish within milliseconds, and the poller adds latency. So one caller at a time
    first waits on its own thread, for up to _INLINE_WAIT_SECONDS.
    """
    signature = inspect.signature(method)

    @_copy_signature(method)
    async def call(self: AsyncClient, /, *arguments: P.args, **options: P.kwargs) -> S:
        bound = signature.bind(self.blocking, *arguments, **options)
        bound.apply_defaults()
        wait, default = bound.arguments["wait"], signature.parameters["wait"].default
        stage = check_stage("fenced" if wait is None and default is None else wait)
        seconds = check_timeout(bound.arguments["timeout"])
        bound.arguments["wait"] = "fenced"
        inline_wait_lock = self._executors.inline_wait_lock

        def call_method() -> Any:
            if (
                executor_name != "erasures"
                or stage == "fenced"
                or not inline_wait_lock.acquire(blocking=False)
            ):
                return method(*bound.args, **bound.kwargs)
            bound.arguments |= {"wait": stage, "timeout": min(seconds, _INLINE_WAIT_SECONDS)}
            try:
                return method(*bound.args, **bound.kwargs)
            except CascadeIncomplete as incomplete:
                return incomplete.receipt
            finally:
                inline_wait_lock.release()

        return await await_stage(
            self,
            await run_in_executor(getattr(self._executors, executor_name), call_method),
            stage,
            seconds,
        )

    return call


async def _await_receipt(
    client: AsyncClient, receipt: Receipt, stage: Stage, seconds: float
) -> Receipt:
    if is_reached_or_held(receipt, stage):
        return receipt
    stage_wait = StageWait(client.session, [receipt.position], stage)
    await client._wait_for_stage(stage_wait, seconds)
    # The blocking wait now ends at its first poll, which needs a timeout that suits a slow server.
    timeout = 0 if stage_wait.unfinished else seconds
    return await run_in_executor(
        client._executors.erasures, client.blocking._wait_for_receipt, receipt, stage, timeout
    )


async def _await_optional_receipt(
    client: AsyncClient, receipt: Receipt | None, stage: Stage, seconds: float
) -> Receipt | None:
    return None if receipt is None else await _await_receipt(client, receipt, stage, seconds)


async def _await_batch(
    client: AsyncClient, batch: Batch, stage: Stage, seconds: float
) -> AsyncBatch:
    async_batch = AsyncBatch(client, batch)
    if not batch._is_deferred:
        await async_batch.wait(stage, timeout=seconds)
    return async_batch


class AsyncBatch:
    """Batch's methods. `async for` yields the current receipt for each request, in order."""

    def __init__(self, client: AsyncClient, batch: Batch) -> None:
        self._client = client
        self.blocking = batch
        self.id = batch.id

    @_copy_signature(Batch.summary)
    async def summary(self) -> BatchSummary:
        return await run_in_executor(self._client._executors.general, self.blocking.summary)

    @_copy_signature(Batch.outcomes)
    async def outcomes(self, after_row: int = 0) -> AsyncIterator[RowOutcome]:
        executor = self._client._executors.general
        async for outcome in iterate_in_executor(
            executor, await run_in_executor(executor, self.blocking.outcomes, after_row)
        ):
            yield outcome

    @_copy_signature(Batch.iter_results)
    async def iter_results(self, after_row: int = 0) -> AsyncIterator[RowResult]:
        results = self.blocking.iter_results(after_row)  # It is lazy, so this does not block.
        async for result in iterate_in_executor(self._client._executors.general, results):
            yield result

    @_copy_signature(Batch.wait)
    async def wait(
        self,
        stage: Stage = "erased",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: OnProgress | None = None,
    ) -> None:
        stage, seconds = check_stage(stage), check_timeout(timeout)
        executor = self._client._executors.batches
        delays = self.blocking._poll_until_started(seconds)
        async for delay in iterate_in_executor(executor, delays, chunk_size=1):
            await asyncio.sleep(delay)
            seconds = max(0, seconds - delay)
        report_progress = on_progress or (lambda stage, done_count: None)
        requests = await run_in_executor(
            executor,
            self.blocking._fence_requests,
            lambda done_count: report_progress("fenced", done_count),
        )
        positions = (position for position, _ in requests)
        stage_wait = await run_in_executor(
            executor, StageWait, self._client.session, positions, stage
        )
        await self._client._wait_for_stage(
            stage_wait,
            seconds,
            on_progress
            and (lambda pending: report_progress(stage_wait.awaited_stage, len(self) - pending)),
        )
        if stage_wait.unfinished or len(requests) < len(self):
            # This raises CascadeIncomplete or BatchIncomplete.
            await run_in_executor(executor, self.blocking.wait, stage, timeout=0)

    def __len__(self) -> int:
        return len(self.blocking)

    async def __aiter__(self) -> AsyncIterator[Receipt]:
        executors = self._client._executors
        receipts = await run_in_executor(executors.batches, self.blocking.__iter__)
        async for receipt in iterate_in_executor(executors.general, receipts):
            yield receipt


class AsyncClient:
    """Client's methods as coroutines, and its iterators as async ones.

    Get one from `efface.connect_async`, or wrap a Client, whose connections it then shares. It
    belongs to no event loop and is fork-safe.
    Callers that wait for forgets hold no threads or connections.
    """

    def __init__(self, client: Client) -> None:
        self.blocking = client
        self.session = client.session
        self.tenant = client.tenant
        self.actor = client.actor

    @property
    def _executors(self) -> Executors:
        return get_executors(self.session)

    write = _wrap_call(Client.write)
    write_many = _wrap_call(Client.write_many)
    check_row = _wrap_call(Client.check_row)
    read = _wrap_call(Client.read)
    records = _wrap_iterator(Client.records)
    scopes = _wrap_iterator(Client.scopes)
    search = _wrap_call(Client.search)
    replicate = _wrap_call(Client.replicate)
    delete = _wrap_call(Client.delete)
    delete_scope = _wrap_call(Client.delete_scope)
    set_ttl = _wrap_call(Client.set_ttl)
    ticket = _wrap_call(Client.ticket)

    forget = _wrap_waiting_call(Client.forget, _await_receipt)
    forget_subject = _wrap_waiting_call(Client.forget_subject, _await_receipt)
    forget_scope = _wrap_waiting_call(Client.forget_scope, _await_receipt)
    forget_tenant = _wrap_waiting_call(Client.forget_tenant, _await_receipt)
    forget_subjects = _wrap_waiting_call(Client.forget_subjects, _await_batch, "batches")
    receipt = _wrap_waiting_call(Client.receipt, _await_receipt, "general")
    preview = _wrap_call(Client.preview)
    find_mentions = _wrap_call(Client.find_mentions, "batches")
    lookup = _wrap_call(Client.lookup)
    reinstate = _wrap_call(Client.reinstate)
    reinstate_tenant = _wrap_call(Client.reinstate_tenant)

    preview_batch = _wrap_call(Client.preview_batch, "batches")
    submit_batch = _wrap_batch_call(Client.submit_batch)
    submit_forget = _wrap_batch_call(Client.submit_forget)
    cancel_batch = _wrap_call(Client.cancel_batch, "erasures")
    approve_batch = _wrap_call(Client.approve_batch)
    start_batch = _wrap_call(Client.start_batch)
    is_approval_required = _wrap_call(Client.is_approval_required)
    list_cases = _wrap_call(Client.list_cases)
    find_requests = _wrap_call(Client.find_requests)
    enqueue_forget = _wrap_call(Client.enqueue_forget)
    batch = _wrap_batch_call(Client.batch)
    digest = _wrap_call(Client.digest)
    batches = _wrap_call(Client.batches)
    clock = _wrap_call(Client.clock)
    extend = _wrap_call(Client.extend)
    due = _wrap_call(Client.due)

    track = _wrap_call(Client.track)
    untrack = _wrap_call(Client.untrack)
    confirm = _wrap_call(Client.confirm)
    list_connected_stores = _wrap_call(Client.list_connected_stores, "audits")
    check_plans = _wrap_call(Client.check_plans, "audits")
    preview_reapply = _wrap_call(Client.preview_reapply, "audits")
    reapply = _wrap_call(Client.reapply, "audits")
    confirm_removal = _wrap_call(Client.confirm_removal)

    hold = _wrap_call(Client.hold)
    holds = _wrap_call(Client.holds)
    release = _wrap_waiting_call(Client.release, _await_optional_receipt)
    link = _wrap_waiting_call(Client.link, _await_optional_receipt)
    unlink = _wrap_call(Client.unlink)
    export = _wrap_call(Client.export)
    stream_export = _wrap_iterator(Client.stream_export)

    status = _wrap_call(Client.status)
    audit = _wrap_call(Client.audit, "audits")
    certificate = _wrap_call(Client.certificate)
    render_certificate = _wrap_call(Client.render_certificate)
    stream_report = _wrap_iterator(Client.stream_report)
    write_report = _wrap_call(Client.write_report)
    public_key = _wrap_call(Client.public_key)

    create_token = _wrap_call(Client.create_token)
    tokens = _wrap_call(Client.tokens)
    revoke_token = _wrap_call(Client.revoke_token)
    sign_in_link = _wrap_call(Client.sign_in_link)

    instances = _wrap_call(Client.instances)
    add_instance = _wrap_call(Client.add_instance)
    rebalance = _wrap_call(Client.rebalance)
    drain_instance = _wrap_call(Client.drain_instance)
    retire_dead_instance = _wrap_call(Client.retire_dead_instance)
    declare_destroyed = _wrap_call(Client.declare_destroyed)
    await_moves = _wrap_call(Client.await_moves, "audits")

    close = _wrap_call(Client.close)

    @_copy_signature(Client.sync)
    async def sync(
        self, timeout: float | None = DEFAULT_TIMEOUT, *, scopes: Iterable[str] | None = None
    ) -> None:
        delays = self.blocking._poll_until_indexed(timeout, scopes)
        async for delay in iterate_in_executor(self._executors.general, delays, chunk_size=1):
            await asyncio.sleep(delay)

    @_copy_signature(Client.for_tenant)
    def for_tenant(
        self, tenant: str, *, actor: str | None = None, new_tenant: bool = False
    ) -> Self:
        return type(self)(self.blocking.for_tenant(tenant, actor=actor, new_tenant=new_tenant))

    async def _wait_for_stage(
        self, wait: StageWait, seconds: float, on_progress: Callable[[int], None] | None = None
    ) -> None:
        await self._executors.poller.wait_for_completion(self.session, wait, seconds, on_progress)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Connecting:
    """Await it for a client to close yourself, or enter it with `async with`."""

    def __init__(self, open_client: Callable[[], Client]) -> None:
        self._open_client = open_client

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncClient:
        self._client = AsyncClient(await asyncio.to_thread(self._open_client))
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect_async(
    home: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    *,
    new_tenant: bool = False,
) -> Connecting:
    """As `connect`, for `async with` or `await`."""
    return Connecting(partial(connect, home, tenant, new_tenant=new_tenant))
