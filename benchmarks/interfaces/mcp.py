"""`efface mcp`, driven over standard input and output by the SDK's client."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mcp
from anyio.from_thread import start_blocking_portal

from benchmarks.helpers import check_result
from benchmarks.helpers.bench import EFFACE_EXECUTABLE
from benchmarks.interfaces.interface import TEAM_SCOPES, Address, Filter, Interface


class Mcp(Interface):
    name = "MCP"

    @contextmanager
    def connect(self) -> Iterator[None]:
        options = ["--home", str(self.stack.home), "--scope", self.scope, "--may-forget-anyone"]
        options += [f"--read-scope={scope}" for scope in TEAM_SCOPES]
        server = mcp.StdioServerParameters(command=str(EFFACE_EXECUTABLE), args=["mcp", *options])
        with (
            start_blocking_portal() as self._portal,
            self._portal.wrap_async_context_manager(mcp.Client(server)) as self._client,
        ):
            self._portal.call(self._client.list_tools)  # As a host does, before its first call.
            yield

    def _call_tool(self, tool: str, **arguments: object) -> Any:
        result = self._portal.call(self._client.call_tool, tool, arguments)
        check_result(
            not result.is_error, f"the tool {tool} to succeed: {result.content[0].text[:200]}"
        )
        return result.structured_content

    def write(self, key: str, value: str, sources: Sequence[Address] = ()) -> int:
        source_arguments = [{"scope": scope, "key": source} for scope, source in sources]
        written = self._call_tool(
            "write", scope=self.scope, key=key, value=value, sources=source_arguments
        )
        return written["generation"]

    def read(self, key: str) -> str:
        return self._call_tool("read", scope=self.scope, key=key)["value"]

    def search(self, query: str, scopes: Sequence[str], members: Filter = None) -> list[str]:
        hits = self._call_tool("search", scope=scopes, query=query, filter=members)["hits"]
        return [hit["key"] for hit in hits]

    def preview(self, subject: str) -> int:
        return self._call_tool("preview", subject=subject)["records"]

    def forget(self, subject: str, wait: str) -> tuple[str, str]:
        if wait != "erased":
            raise NotImplementedError
        outcome = self._call_tool("forget_subject", subject=subject)
        return outcome["request"], outcome["status"]

    def preview_entries(self, subject: str) -> int | None:
        return self._call_tool("preview", subject=subject)["connected"]
