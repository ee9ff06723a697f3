"""The one-page PDF of a certificate."""

import io
from typing import Any

from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Table

from efface.certificates import get_public_pem, verify
from efface.documents import layout
from efface.documents.fonts import REGULAR, RENDER_LOCK
from efface.documents.layout import AMBER, GREEN, MUTED, make_heading, make_text
from efface.documents.statement import Statement, build_statement
from efface.signed_pdf import ATTACHMENT_NAME, sign_pdf

_TITLE = "Certificate of erasure"
_NAME_LIMITS = (200, 48, 24, 12, 6, 3, 1)
_UNBOUNDED_HEIGHT = 1e9
_MIN_SCALE = 0.8
"""Lists are shortened before the text is scaled down further than this."""
_RESULT_COLORS = {"Erased": GREEN, "Deleted": GREEN, "Nothing found": MUTED, "Nothing new": MUTED}


def render_certificate(certificate: str, private_pem: bytes) -> bytes:
    """Return a signed PDF that describes and carries the JWS `certificate`."""
    claims = verify(certificate, get_public_pem(private_pem))
    with RENDER_LOCK:
        pdf = layout.build_pdf(
            _TITLE,
            "Issued with Efface. It states what was known at the time of issue.",
            [_fit_to_page(claims)],
            numbered=False,
        )
    return sign_pdf(pdf, certificate, private_pem)


class _ScaledPage(Flowable):
    """A statement, laid out to fill the page's width when it is drawn at `scale`."""

    def __init__(self, statement: Statement, scale: float) -> None:
        super().__init__()
        self.width, self.height, self._scale = layout.WIDTH, layout.HEIGHT, scale
        self._positions: list[tuple[Flowable, float]] = []
        canvas, offset = Canvas(io.BytesIO()), 0.0
        # A Table keeps the width of its first layout, so each scale needs new flowables.
        for flowable in _make_flowables(statement):
            _, height = flowable.wrapOn(canvas, self.width / scale, _UNBOUNDED_HEIGHT)
            offset += flowable.getSpaceBefore() + height
            self._positions.append((flowable, self.height / scale - offset))
            offset += flowable.getSpaceAfter()
        self.has_overflow = offset * scale > self.height

    def draw(self) -> None:
        self.canv.scale(self._scale, self._scale)
        for flowable, y in self._positions:
            flowable.drawOn(self.canv, 0, y)


def _fit_to_page(claims: dict[str, Any]) -> _ScaledPage:
    """Return the most detailed statement that fits on one page, at the largest scale."""
    for max_names in _NAME_LIMITS:
        statement = build_statement(claims, max_names)
        if not _ScaledPage(statement, _MIN_SCALE).has_overflow:
            break
    scale = 1.0
    while (page := _ScaledPage(statement, scale)).has_overflow:
        scale = scale - 0.05 if scale > 0.5 else scale / 2
    return page


def _make_flowables(statement: Statement) -> list[Flowable]:
    color = AMBER if statement.is_qualified else GREEN
    headline = make_text(statement.headline, 13, color, bold=True, spaceAfter=2)
    actions = [
        (
            action.location,
            make_text(action.result, color=_RESULT_COLORS.get(action.result, AMBER), bold=True),
            action.detail,
        )
        for action in statement.actions
    ]
    references = "  ·  ".join(f"{label} {value}" for label, value in statement.references)
    return [
        layout.make_title(_TITLE),
        make_text(references, 9.5, MUTED),
        layout.make_panel([[headline, make_text(statement.summary, 9.5)]], color),
        make_heading("What was done, and where"),
        layout.make_table(("System", "Result", "Details"), actions, (23, 15, 62)),
        make_heading("When"),
        _make_timeline(statement.times),
        *([make_heading("Limits of this erasure")] if statement.limits else []),
        *map(layout.make_bullet, statement.limits),
        make_heading("How to check this certificate"),
        make_text(
            "This file is digitally signed, and has the full statement attached as "
            f"{ATTACHMENT_NAME}. Get the sender's public key from a source that you trust. With "
            "the Efface program, you or an adviser can then check offline that the file is genuine "
            "and unchanged:"
        ),
        layout.make_panel([make_text("efface verify certificate.pdf --key public-key.pem")]),
        layout.make_note("Keep the original file: a printed or re-saved copy cannot be checked."),
    ]


def _make_timeline(times: list[tuple[str, str]]) -> Table:
    cells = [
        [make_text(label, 8, MUTED), *map(make_text, value.split(", "))] for label, value in times
    ]
    return Table(
        [cells],
        [f"{100 / len(cells)}%"] * len(cells),
        hAlign="LEFT",
        style=[("LEFTPADDING", (0, 0), (-1, -1), 0), ("FONTNAME", (0, 0), (-1, -1), REGULAR)],
    )
