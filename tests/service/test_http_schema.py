import os
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
from http_helpers import get_example_body, get_operations

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
CHECKS = (
    *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
    *("response_schema_conformance", "negative_data_rejection"),
)


def test_schemathesis_finds_no_server_error_and_no_response_outside_the_schema(api, tmp_path):
    command = [PROGRAMS / "schemathesis", "run"]
    command += [str(api.base_url.join("/openapi.json")), "--checks", ",".join(CHECKS)]
    command += ["--header", f"Authorization: {api.headers['authorization']}"]
    command += ["--phases", "examples,fuzzing", "--max-examples", "12", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert api.request_json("/v1/erasures")["items"], "its calls never got as far as an erasure"


def test_every_body_has_an_example_and_every_example_fits_its_schema(schema):
    for operation in get_operations(schema).values():
        assert operation["description"]
        assert get_example_body(schema, operation) or "requestBody" not in operation
    for name, model in schema["components"]["schemas"].items():
        full_schema = {"$ref": f"#/components/schemas/{name}", "components": schema["components"]}
        for example in model.get("examples", ()):
            jsonschema_rs.validate(full_schema, example)
            assert example.keys() <= model["properties"].keys()


def test_the_manual_names_every_route(schema):
    manual = (ROOT / "docs/reference/http.md").read_text()
    assert [path for path in schema["paths"] if f"{path}`" not in manual] == []


def test_the_manuals_first_example_runs(stack, mem):
    script = (ROOT / "docs/reference/http.md").read_text().split("```")[1].removeprefix("sh")
    script = f'efface() {{ command efface "$@" --tenant {mem.tenant}; }}{script}'
    environment = os.environ | {"EFFACE_HOME": str(stack.home)}
    environment |= {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    output = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
    assert '"status":"scrubbed","reason":"live","records":1' in output
    assert "MemoryForgotten" in output
