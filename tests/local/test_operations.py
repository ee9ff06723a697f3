"""What `efface up` and `efface status` print, and settings that are tables."""

import pytest
from click.testing import CliRunner

import efface
from efface.cli import operations
from efface_registry.config.settings import load_settings
from efface_workers.jobs.queue import get_transport_options


def test_up_explains_how_to_get_a_link_when_only_another_tenant_has_data(new_stack):
    stack = new_stack().start()
    assert "/sign-in#" in stack.run_cli("up").stdout
    with stack.connect("shop") as mem:
        mem.write("user:ana", "diet", "vegan")
    completed = stack.run_cli("up")
    assert (completed.returncode, "/sign-in#" in completed.stdout) == (0, False)
    assert "efface dashboard --tenant NAME" in completed.stdout
    assert "/sign-in#" in stack.run_cli("up", tenant="shop").stdout


def test_status_prints_every_line_of_residue(stack, monkeypatch):
    lines = ["primary: a WAL segment is archived", "inverted_index-2: its disk was lost"]
    monkeypatch.setattr(efface.Status, "residue", property(lambda _: lines))
    output = CliRunner().invoke(operations.show_status, ["--home", str(stack.home)]).output
    assert [line for line in lines if line in output] == lines


def test_a_variable_gives_a_table_as_json(tmp_path, monkeypatch):
    monkeypatch.setenv("EFFACE_JOBS_TRANSPORT_OPTIONS", '{"global_keyprefix": "shop:"}')
    assert get_transport_options(load_settings(tmp_path))["global_keyprefix"] == "shop:"
    monkeypatch.setenv("EFFACE_STORES", "password=hunter2")
    with pytest.raises(efface.SetupError, match=r"^EFFACE_STORES must be a JSON object$"):
        load_settings(tmp_path)


@pytest.mark.parametrize("option", ['sep = "."', "global_keyprefix = 1", "priority_steps = [3]"])
def test_a_transport_option_that_would_lose_jobs_is_refused(tmp_path, option):
    (tmp_path / "efface.toml").write_text(f"[jobs_transport_options]\n{option}")
    with pytest.raises(efface.SetupError, match=option.split()[0]):
        get_transport_options(load_settings(tmp_path))
