"""Lists the names that programs depend on. It runs on both the released and the present code."""

import asyncio
import dataclasses
import inspect
import re
import sys
from importlib.metadata import entry_points

import click
import httpx2
import mcp

import efface


def fetch_service_path(service_url, token, path):
    headers = {"Authorization": f"Bearer {token}"}
    response = httpx2.get(service_url + path, headers=headers, trust_env=False, timeout=60)
    return response.raise_for_status()


def list_http_routes(service_url, token):
    """Return `METHOD PATH OPERATION_ID` for each operation of the OpenAPI schema."""
    paths = fetch_service_path(service_url, token, "/openapi.json").json()["paths"]
    return {
        f"{method.upper()} {path} {operation['operationId']}"
        for path, operations in paths.items()
        for method, operation in operations.items()
    }


def list_metrics(service_url, token):
    """Return `NAME TYPE` for each metric family."""
    exposition = fetch_service_path(service_url, token, "/metrics").text
    return set(re.findall(r"^# TYPE (.+)$", exposition, re.MULTILINE))


def list_mcp_tools(home, tenant):
    """Return `TOOL` and `TOOL(ARGUMENT)` for each tool of a server that has every right."""
    arguments = ["-m", "efface", "mcp", "--home", str(home), "--tenant", tenant]
    arguments += ["--scope", "org:acme", "--may-forget-scopes", "--may-forget-anyone"]
    environment = {"PYTHONPATH": ":".join(sys.path)}
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=environment)

    async def fetch_tools():
        async with mcp.Client(mcp.stdio_client(server, errlog=sys.__stderr__)) as client:
            return (await client.list_tools()).tools

    tools = asyncio.run(fetch_tools())
    return {tool.name for tool in tools} | {
        f"{tool.name}({argument})" for tool in tools for argument in tool.input_schema["properties"]
    }


def list_commands():
    """Return `efface COMMAND` and `efface COMMAND OPTION` for each command and subcommand."""

    def iterate_names(path, command):
        yield path
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                yield from (f"{path} {flag}" for flag in parameter.opts + parameter.secondary_opts)
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from iterate_names(f"{path} {name}", subcommand)

    [entry_point] = entry_points(group="console_scripts", name="efface")
    return set(iterate_names("efface", entry_point.load()))


def list_settings(client):
    return set(inspect.signature(type(client.session.settings)).parameters)


def list_python_names():
    """Return `NAME`, `CLASS.MEMBER` and `FUNCTION(PARAMETER)` for all that `efface` exports."""

    def iterate_names(path, value):
        yield path
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters
            yield from (f"{path}({name})" for name in parameters if name != "self")
        elif inspect.isclass(value):
            members = set(dir(value)) - set(dir(Exception))
            if dataclasses.is_dataclass(value):
                members |= {field.name for field in dataclasses.fields(value)}
            for name in members:
                if not name.startswith("_"):
                    yield from iterate_names(f"{path}.{name}", getattr(value, name, None))

    exports = {name: getattr(efface, name) for name in dir(efface) if not name.startswith("_")}
    return {
        path
        for name, value in exports.items()
        if callable(value) and value.__module__.startswith("efface")
        for path in iterate_names(name, value)
    }


def collect_surface(home, client, service_url):
    """Return the set of names of each kind, for the running stack at `home`."""
    token = client.create_token("viewer").token
    return {
        "http_routes": list_http_routes(service_url, token),
        "metrics": list_metrics(service_url, token),
        "mcp_tools": list_mcp_tools(home, client.tenant),
        "commands": list_commands(),
        "settings": list_settings(client),
        "python_names": list_python_names(),
    }
