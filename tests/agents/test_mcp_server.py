import asyncio
import json
import subprocess
import sys

import mcp
import pytest
from harness import make_canary, wait_until
from mcp.client.stdio import stdio_client

import efface
from efface.mcp import tools
from efface.mcp.grant import Grant
from efface.mcp.server import build_server

ANA = "user:ana@example.com"


def read_result(result):
    """A result repeats its text as structured content, and an error has only the text."""
    document = json.loads(result.content[0].text)
    assert result.is_error == ("error" in document)
    assert result.structured_content == (None if result.is_error else document)
    return document


class ToolClient:
    """Calls tools through the SDK's client, on a server in this process."""

    def __init__(self, mem, *scopes, ticket=None, **rights):
        self.server = build_server(efface.AsyncClient(mem), Grant(scopes, **rights), ticket)

    def _with_client(self, use):
        async def main():
            async with mcp.Client(self.server) as client:
                return await use(client)

        return asyncio.run(main())

    def __call__(self, tool, **arguments):
        result = self._with_client(lambda client: client.call_tool(tool, arguments))
        return read_result(result)

    def list_tools(self):
        return {
            tool.name: tool for tool in self._with_client(lambda client: client.list_tools()).tools
        }


def test_the_sdk_client_drives_the_command_over_stdio_and_nothing_personal_is_logged(
    stack, mem, tmp_path
):
    secret, name = make_canary(), make_canary()
    address = {"scope": f"user:{name}", "key": f"key-{secret}"}
    options = ["--home", str(stack.home), "--tenant", mem.tenant, "--scope", address["scope"]]
    command = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "efface", "mcp", *options]
    )

    async def main(log):
        async with mcp.Client(stdio_client(command, errlog=log)) as client:

            async def call(tool, **arguments):
                return read_result(await client.call_tool(tool, arguments))

            listed = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
            assert {name: (h.read_only_hint, h.destructive_hint) for name, h in listed.items()} == {
                **dict.fromkeys(["read", "search", "preview"], (True, False)),
                **dict.fromkeys(["write", "forget"], (False, True)),
            }
            written = await call("write", **address, value=f"allergic to {secret}")
            assert (await call("read", **address))["generation"] == written["generation"]
            search_result = await call("search", scope=address["scope"], query="allergic")
            assert [hit["value"] for hit in search_result["hits"]] == [f"allergic to {secret}"]
            assert (await call("preview", **address))["records"] == 1
            outcome = await call("forget", **address)
            assert outcome["status"] == "erased"
            assert mem.receipt(outcome["request"]).actor == "mcp"
            return [
                await call("read", **address),
                await call("write", **address, value=secret),
                await call("write", **address, value=secret, subjects=secret),
                await call("write", **address, value=secret, **{secret: 1}),
                await call("write", **address, value=secret, sources=[{secret: secret}]),
                await call("read", scope=f"org:{secret}", key=secret),
                await call(secret),
            ]

    with (tmp_path / "log").open("w") as log:
        errors = asyncio.run(main(log))
    assert [error["error"] for error in errors] == [
        *["MemoryForgotten"] * 2,
        *["InvalidInput"] * 3,
        *["NotAllowed", "InvalidInput"],
    ]
    output = json.dumps(errors) + (tmp_path / "log").read_text()
    assert secret not in output
    assert name not in output


def test_expired_may_be_retried_and_forgotten_may_not(mem):
    agent = ToolClient(mem, ANA)
    agent("write", scope=ANA, key="brief", value="v", ttl=0.01)
    expired = wait_until(
        lambda: (reply := agent("read", scope=ANA, key="brief")).get("error") and reply
    )
    assert (expired["error"], expired["retryable"]) == ("MemoryExpired", True)
    agent("forget", scope=ANA, key="brief")
    forgotten = agent("read", scope=ANA, key="brief")
    assert (forgotten["error"], forgotten["retryable"]) == ("MemoryForgotten", False)


@pytest.mark.parametrize("value", ["[1, 2]", "null", '{"a": 1}', {"a": [1, None]}, None])
def test_a_value_reads_back_as_it_was_sent_even_if_it_is_text_that_looks_like_json(mem, value):
    agent = ToolClient(mem, ANA)
    agent("write", scope="user:Ana@Example.com", key="k", value=value)
    assert agent("read", scope=ANA, key="k")["value"] == value


def test_other_scopes_give_the_same_error_whether_they_are_full_empty_or_forgotten(mem):
    agent = ToolClient(mem, ANA)
    mem.write("org:full", "k", "v")
    mem.forget_scope("org:gone", wait="fenced")
    replies = [
        [
            agent("read", scope=scope, key="k"),
            agent("search", scope=scope, query="v"),
            agent("write", scope=scope, key="k", value="changed"),
            agent("write", scope=ANA, key="k", value="v", sources=[{"scope": scope, "key": "k"}]),
            agent("preview", scope=scope, key="k"),
            agent("forget", scope=scope, key="k"),
        ]
        for scope in ("org:full", "org:empty", "org:gone")
    ]
    assert replies[0] == replies[1] == replies[2]
    assert {reply["error"] for reply in replies[0]} == {"NotAllowed"}
    assert mem.read("org:full", "k").value == "v"


def test_a_read_scope_can_be_read_and_cited_but_not_changed(mem):
    mem.write("org:acme", "menu", "satay")
    agent = ToolClient(mem, ANA, read_scopes=["org:acme"])
    tool_list = {"scope": "org:acme", "key": "menu"}
    source = tool_list | {"generation": agent("read", **tool_list)["generation"]}
    assert agent("write", **tool_list, value="x")["error"] == "NotAllowed"
    assert agent("forget", **tool_list)["error"] == "NotAllowed"
    agent("write", scope=ANA, key="plan", value="skip lunch", sources=[source], subjects=["bo"])
    assert mem.preview(subject="bo").records == 1
    assert mem.forget("org:acme", "menu", wait="fenced").records == 2
    assert ToolClient(mem, read_scopes=[ANA]).list_tools().keys() == {"read", "search"}


def test_a_forget_follows_copies_into_other_scopes_without_disclosing_them(mem):
    agent = ToolClient(mem, ANA)
    mem.write(ANA, "diet", "no peanuts")
    mem.write(ANA, "plan", "no satay", sources=[(ANA, "diet")])
    key_preview = agent("preview", scope=ANA, key="diet")
    mem.write("org:acme", "catering", "no satay", sources=[(ANA, "diet")])
    mem.replicate(ANA, "diet", to="team:kitchen")
    mem.write("org:acme", "seat", "window", subjects=["ana@example.com"])
    assert agent("preview", scope=ANA, key="diet") == key_preview
    assert (key_preview["records"], key_preview["derived"], key_preview["replicas"]) == (2, 1, 0)
    assert agent("forget", scope=ANA, key="diet").keys() == {"request", "status"}
    assert [(r.scope, r.key) for s in mem.scopes() for r in mem.records(s)] == [
        ("org:acme", "seat")
    ]


def test_a_person_or_a_whole_scope_is_forgotten_only_with_that_right(mem):
    mem.write(ANA, "k", "v")
    mem.write("org:acme", "seat", "window", subjects=["ana@example.com"])
    mem.write("user:bo", "k", "v")
    mem.write("session:1", "k", "v")
    plain = ToolClient(mem, ANA)
    assert plain("forget_subject", subject="ana@example.com")["error"] == "InvalidInput"
    assert plain("forget_scope", scope=ANA)["error"] == "InvalidInput"
    assert plain("forget", scope=ANA)["error"] == "InvalidInput"
    assert plain("forget", scope=ANA, key="k", dry_run=True)["error"] == "InvalidInput"
    assert plain("preview", subject="ana@example.com")["error"] == "NotAllowed"

    subject_agent = ToolClient(
        mem, "session:1", forget_subjects=["ana@example.com"], forget_scopes=True
    )
    assert subject_agent("forget_subject", subject="bo")["error"] == "NotAllowed"
    assert subject_agent("forget_scope", scope="user:bo")["error"] == "NotAllowed"
    assert subject_agent("preview", subject="ANA@example.com")["records"] == 2
    assert subject_agent("forget_subject", subject="ANA@example.com")["status"] == "erased"
    assert subject_agent("forget_scope", scope="session:1")["status"] == "erased"
    assert list(mem.scopes()) == ["user:bo"]
    assert (
        ToolClient(mem, ANA, forget_anyone=True)("forget_subject", subject="bo")["status"]
        == "erased"
    )


def test_a_held_or_unfinished_forget_is_never_called_erased(stack, mem, monkeypatch):
    agent = ToolClient(mem, ANA, "user:bo")
    mem.write(ANA, "k", "v")
    mem.write("user:bo", "k", "v")
    mem.hold("ana@example.com", reason="case-1")
    assert agent("forget", scope=ANA, key="k")["status"] == "fenced"
    mem.release("ana@example.com", reason="case-1")
    monkeypatch.setattr(tools, "WAIT_SECONDS", 0.05)
    with stack.pause_processes("inverted_index"):
        assert agent("forget", scope="user:bo", key="k")["status"] == "fenced"


def test_a_reinstated_scope_is_writable_only_with_its_ticket(mem):
    mem.forget_scope(ANA)
    ticket = mem.reinstate(scope=ANA, reason="signed-up-again")
    assert (
        ToolClient(mem, ANA)("write", scope=ANA, key="k", value="v")["error"] == "MemoryForgotten"
    )
    assert "generation" in ToolClient(mem, ANA, ticket=ticket)(
        "write", scope=ANA, key="k", value="v"
    )


def test_an_unexpected_error_is_not_quoted(mem, monkeypatch):
    def raise_error(*_):
        raise ValueError("ana's secret")

    monkeypatch.setattr(mem, "_read_record", raise_error)
    reply = ToolClient(mem, ANA)("read", scope=ANA, key="k")
    assert reply["error"] == "EffaceError"
    assert "secret" not in reply["message"]


@pytest.mark.parametrize(
    ("scopes", "read_scopes"), [([], []), (["user:*"], []), (["ana"], []), ([ANA], [ANA])]
)
def test_a_grant_that_is_empty_or_unclear_is_refused(scopes, read_scopes):
    with pytest.raises(efface.InvalidInput):
        Grant(scopes, read_scopes)


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("mcp", "from efface.cli import main; main(['mcp', '--scope', 'user:ana'])"),
        ("langgraph", "import efface.langgraph"),
    ],
)
def test_a_missing_extra_is_reported_with_its_install_command(extra, use, tmp_path):
    script = f"import sys; sys.modules[{extra!r}] = None; {use}"
    completed = subprocess.run(
        [sys.executable, "-c", script],
        env={"EFFACE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 1
    assert f"pip install 'PATH/TO/CLONE[{extra}]'" in completed.stderr


def test_an_overwrite_keeps_the_subjects_unless_it_names_some(mem):
    agent = ToolClient(mem, "org:acme")
    for key, lineage in {"kept": {}, "reset": {"subjects": []}}.items():
        agent("write", scope="org:acme", key=key, value="first", subjects=["ana"])
        agent("write", scope="org:acme", key=key, value="edited", **lineage)
    mem.forget_subject("ana")
    assert [record.key for record in mem.records("org:acme")] == ["reset"]


def test_a_search_of_several_scopes_needs_a_grant_for_each(mem):
    for scope in ANA, "org:acme", "org:private":
        for year in 2025, 2026:
            mem.write(scope, str(year), {"text": "lentil soup", "year": year})
    call = ToolClient(mem, ANA, read_scopes=["org:acme"])
    hits = call("search", scope=[ANA, "org:acme"], query="soup", filter={"year": 2026})["hits"]
    assert {(hit["scope"], hit["key"]) for hit in hits} == {(ANA, "2026"), ("org:acme", "2026")}
    assert call("search", scope=[ANA, "org:private"], query="soup")["error"] == "NotAllowed"
    assert call("search", scope=[], query="soup")["error"] == "InvalidInput"
    assert call("search", scope=ANA, query="soup", filter={"$or": []})["error"] == "InvalidInput"
