"""A file of requests: preview, then confirm.

The file names people, so the service keeps nothing of it between the steps. The browser sends it
each time, and a signature proves that the confirmed file and options are those of the preview.
"""

import hashlib
import io
from functools import partial
from typing import NamedTuple

from fastapi import Request, Response
from starlette.datastructures import FormData, UploadFile

from efface import file_batch
from efface.http.authentication import MAX_UPLOAD_BYTES, UPLOAD_PATH
from efface.http.dashboard import delays, file_options
from efface.http.dashboard.actions import run_action
from efface.http.dashboard.forms import (
    Form,
    create_csrf_router,
    get_form_text,
    get_optional_text,
    is_equal_secret,
)
from efface.http.dashboard.messages import OPTION_LABELS
from efface.http.dashboard.pages import make_download, render_page
from efface.http.dashboard.targets import list_id_types
from efface.http.state import Caller, Eraser
from efface.request_files import Ambiguous, Options, RequestFile, read_requests, write_report
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import check_code

_FIELD_NAMES = ("case", "received", "law", "repeat", "id_type", *OPTION_LABELS)

router = create_csrf_router()


class _Upload(NamedTuple):
    content: bytes
    name: str | None
    options: Options
    file: RequestFile
    case: str | None
    repeat: bool
    id_type: str | None
    signature: str


@router.get(UPLOAD_PATH)
def show_upload_form(request: Request, caller: Eraser) -> Response:
    return _render_upload(request, FormData())


@router.post(UPLOAD_PATH)
async def upload_file(request: Request, caller: Eraser, form: Form) -> Response:
    run_bulk = caller.service.run_bulk
    try:
        upload = await run_bulk(_read_upload, caller, form)
        if "confirm" not in form:
            return await run_bulk(_preview_upload, request, caller, form, upload)
        if not is_equal_secret(get_form_text(form, "confirm"), upload.signature):
            raise InvalidInput("Nothing was erased: this is not what was previewed. Preview again")
        submit = partial(_submit_upload, caller, form, upload)
        return await run_action(request, form, submit, is_bulk=True)
    except Ambiguous as error:
        return await run_bulk(_render_upload, request, form, 422, questions=error.questions)
    except InvalidInput as error:
        return await run_bulk(_render_upload, request, form, 422, error=error)


def _read_upload(caller: Caller, form: FormData) -> _Upload:
    if not isinstance(part := form.get("file"), UploadFile):
        raise InvalidInput("Choose a file")
    content, options = part.file.read(), file_options.parse_options(form)
    received, case, id_type = (
        get_optional_text(form, name) for name in ("received", "case", "id_type")
    )
    repeat = bool(get_form_text(form, "repeat"))
    if case:
        check_code(case, "case")
    file = file_batch.apply_received_date(read_requests(content, part.filename, options), received)
    digest = hashlib.sha256(content).hexdigest()
    signed_fields = digest, part.filename, options, received, case, repeat, id_type
    signature = caller.service.sign("upload", caller.grant.actor, repr(signed_fields))
    return _Upload(content, part.filename, options, file, case, repeat, id_type, signature)


def _submit_upload(caller: Caller, form: FormData, upload: _Upload) -> str:
    default_delay = delays.get_default_delay(file_batch.get_max_grace_period(upload.file))
    batch = caller.client.submit_batch(
        upload.file,
        case=upload.case,
        repeat=upload.repeat,
        id_type=upload.id_type,
        include_mentions=bool(get_form_text(form, "include_mentions")),
        grace_period=delays.parse_delay(form, default_delay),
    )
    return f"/batches/{batch.id}"


def _preview_upload(request: Request, caller: Caller, form: FormData, upload: _Upload) -> Response:
    file, mention_error = upload.file, None
    preview_file = partial(
        caller.client.preview_batch, file, repeat=upload.repeat, id_type=upload.id_type
    )
    if "report" in form:
        outcomes = file_batch.forecast_outcomes(file, preview_file())
        write_report(report := io.StringIO(newline=""), file, outcomes)
        return make_download(report.getvalue(), "efface-preview.csv", "text/csv")
    try:
        preview = preview_file(count_mentions=True)
    except InvalidInput as error:  # If the scan is not the cause, the next call raises it too.
        preview, mention_error = preview_file(), error
    max_delay = file_batch.get_max_grace_period(file)
    return _render_upload(
        request,
        form,
        preview=preview,
        mention_error=mention_error,
        has_uncounted_stores=file_batch.has_uncounted_stores(preview),
        counts=file_batch.count_rows(file),
        columns=file_batch.label_columns(file.screen_columns),
        ignored_statuses=file_options.find_ignored_statuses(
            upload.content, upload.name, upload.options, file
        ),
        delays=delays.list_delays(max_delay),
        default_delay=delays.get_default_delay(max_delay),
        needs_approval=caller.client.is_approval_required(),
        signature=upload.signature,
    )


def _render_upload(
    request: Request, form: FormData, status: int = 200, **values: object
) -> Response:
    values |= {
        "form_values": {name: get_form_text(form, name) for name in _FIELD_NAMES},
        "answers": file_options.read_answers(form),
        "make_answer": file_options.make_answer,
        "option_labels": OPTION_LABELS,
        "id_types": list_id_types(request.state.caller),
        "max_bytes": MAX_UPLOAD_BYTES,
    }
    return render_page(request, "upload", status, **values)
