"""The `efface` command: a new process for each call."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.interfaces.interface import (
    GRACE_PERIOD,
    STORE,
    Address,
    Filter,
    Interface,
    JsonRows,
)


class Cli(Interface):
    name = "CLI"

    def write(self, key: str, value: str, sources: Sequence[Address] = ()) -> int:
        options = [word for source in sources for word in ("--source", *source)]
        return self.stack.run_command("write", self.scope, key, value, *options)["generation"]

    def prepare_load(self, rows: JsonRows) -> Callable[[], int]:
        file = self.stack.home.parent / "memories.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return lambda: self.stack.run_command("load", file)["written"]

    def read(self, key: str) -> str:
        return self.stack.run_command("read", self.scope, key)["value"]

    def search(self, query: str, scopes: Sequence[str], members: Filter = None) -> list[str]:
        options = [f"--scope={scope}" for scope in scopes[1:]]
        options += ["--filter", json.dumps(members)] if members else []
        return [hit["key"] for hit in self.stack.run_command("search", scopes[0], query, *options)]

    def preview(self, subject: str) -> int:
        return self.stack.run_command("forget", "--subject", subject, "--dry-run")["records"]

    def forget(self, subject: str, wait: str) -> tuple[str, str]:
        receipt = self.stack.run_command("forget", "--subject", subject, "--wait", wait)
        return receipt["id"], receipt["status"]

    def export(self, subject: str) -> dict[str, Any]:
        return self.stack.run_command("export", "--subject", subject)

    def get_certificate(self, request_id: str) -> str:
        return self.stack.run_command("certificate", request_id)["certificate"]

    def audit(self) -> list[Any]:
        return self.stack.run_command("audit")["findings"]

    def count_mentions(self, subject: str) -> int:
        return self.stack.run_command("mentions", "--subject", subject)["records"]

    def schedule_batch(self, subjects: Sequence[str]) -> str:
        file = self.stack.home.parent / "requests.txt"
        file.write_text("\n".join(subjects))
        return self.stack.run_command("forget", file, "--yes", "--grace-period", GRACE_PERIOD)["id"]

    def cancel_batch(self, batch_id: str) -> int:
        return self.stack.run_command("cancel", batch_id)["cancelled"]

    def get_results_csv(self, batch_id: str) -> bytes:
        return self._read_output("csv", "results", batch_id)

    def get_pdf_certificate(self, batch_id: str) -> bytes:
        return self._read_output("pdf", "certificate", batch_id)

    def get_report(self, from_date: str, to_date: str, format: str) -> bytes:
        return self._read_output(format, "report", "--from", from_date, "--to", to_date)

    def _read_output(self, extension: str, *arguments: str) -> bytes:
        """Run a command with `--output`, and return the file that it writes."""
        file = self.stack.home.parent / f"output.{extension}"
        file.unlink(missing_ok=True)
        self.stack.run_command(*arguments, "--output", file)
        return file.read_bytes()

    def back_up_keyring(self, directory: Path) -> None:
        self.stack.run_command("keyring", "backup", directory)

    def check_plan(self, store: str) -> bool:
        return self.stack.run_command("plan", "check", store)["ok"]

    def preview_entries(self, subject: str) -> int | None:
        preview = self.stack.run_command("forget", "--subject", subject, "--dry-run")
        return preview["connected"][STORE]["entries"]

    def reapply_forgets(self, max_people: int) -> list[str]:
        result = self.stack.run_command("stores", "reapply", STORE, "--yes", "--wait", "erased")
        return result["requests"]
