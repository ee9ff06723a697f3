"""The page, text styles and tables that both PDFs use. Every function takes text, not markup."""

import io
from collections.abc import Collection, Sequence
from typing import Any

from reportlab.lib.colors import Color, HexColor, white
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import BaseDocTemplate, Flowable, Frame, PageTemplate, Paragraph, Table

from efface.documents.fonts import BOLD, REGULAR, load_fonts, to_markup

MARGIN = 50
WIDTH, HEIGHT = A4[0] - 2 * MARGIN, A4[1] - 2 * MARGIN - 6
TEXT, MUTED, ACCENT = HexColor("#171c28"), HexColor("#5a6376"), HexColor("#4f46e5")
GREEN, AMBER, RED = HexColor("#087147"), HexColor("#945205"), HexColor("#c0241c")
RULE, PANEL = HexColor("#dde1e8"), HexColor("#f4f5f9")

type Cell = str | Flowable | list[Flowable]


def make_text(
    text: str, size: float = 9, color: Color = TEXT, *, bold: bool = False, **options: Any
) -> Paragraph:
    """Return a paragraph of `text`. `options` are further attributes of its ParagraphStyle."""
    load_fonts()
    style = ParagraphStyle(
        "text",
        fontName=BOLD if bold else REGULAR,
        fontSize=size,
        leading=size * 1.38,
        textColor=color,
        bulletFontName=REGULAR,
        bulletFontSize=size,
        **options,
    )
    return Paragraph(to_markup(text), style)


def make_title(text: str) -> Paragraph:
    return make_text(text, 23, bold=True, spaceAfter=3)


def make_heading(text: str) -> Paragraph:
    return make_text(text, 11, ACCENT, bold=True, spaceBefore=15, spaceAfter=4, keepWithNext=True)


def make_note(text: str) -> Paragraph:
    return make_text(text, 8.5, MUTED, spaceBefore=5)


def make_bullet(text: str) -> Paragraph:
    return make_text(text, bulletText="•", leftIndent=11, spaceAfter=3)


def make_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[Cell | int]],
    width_percentages: Sequence[int],
    numeric_columns: Collection[int] = (),
) -> Table:
    """Return a table of the page's width, with `numeric_columns` aligned to the right."""

    def make_cell(value: Cell | int, column: int, size: float = 9, color: Color = TEXT) -> Cell:
        if not isinstance(value, str | int):
            return value
        alignment = TA_RIGHT if column in numeric_columns else TA_LEFT
        text = value if isinstance(value, str) else f"{value:,}"
        return make_text(text, size, color, alignment=alignment)

    cells = [[make_cell(text, column, 8, MUTED) for column, text in enumerate(headings)]]
    cells += ([make_cell(value, column) for column, value in enumerate(row)] for row in rows)
    return Table(
        cells,
        [f"{percentage}%" for percentage in width_percentages],
        repeatRows=1,
        style=[
            ("FONTNAME", (0, 0), (-1, -1), REGULAR),
            ("VALIGN", (0, 0), (-1, -1), "TOP"),
            ("LINEBELOW", (0, 0), (-1, -1), 0.5, RULE),
            ("LEFTPADDING", (0, 0), (0, -1), 0),
            ("RIGHTPADDING", (-1, 0), (-1, -1), 0),
            ("TOPPADDING", (0, 0), (-1, -1), 3),
            ("BOTTOMPADDING", (0, 0), (-1, -1), 4),
        ],
    )


def make_panel(cells: Sequence[Cell], border_color: Color | None = None) -> Table:
    """Return a shaded row of equally wide `cells`, with a left border of `border_color`."""
    return Table(
        [list(cells)],
        [f"{100 / len(cells)}%"] * len(cells),
        spaceBefore=10,
        style=[
            ("FONTNAME", (0, 0), (-1, -1), REGULAR),
            ("VALIGN", (0, 0), (-1, -1), "TOP"),
            ("BACKGROUND", (0, 0), (-1, -1), PANEL),
            ("LINEBEFORE", (1, 0), (-1, -1), 4, white),
            ("LINEBEFORE", (0, 0), (0, -1), 3, border_color or PANEL, "butt"),
            ("LEFTPADDING", (0, 0), (-1, -1), 12),
            ("RIGHTPADDING", (0, 0), (-1, -1), 10),
            ("TOPPADDING", (0, 0), (-1, -1), 8),
            ("BOTTOMPADDING", (0, 0), (-1, -1), 10),
        ],
    )


def build_pdf(title: str, footer: str, flowables: list[Flowable], *, numbered: bool) -> bytes:
    """Return a PDF of `flowables`. The caller holds `RENDER_LOCK`."""

    def draw_page(canvas: Canvas, _: BaseDocTemplate) -> None:
        canvas.saveState()
        canvas.setFillColor(ACCENT)
        canvas.rect(0, A4[1] - 8, A4[0], 8, stroke=0, fill=1)
        canvas.setFillColor(MUTED)
        canvas.setFont(REGULAR, 7.5)
        canvas.drawString(MARGIN, 32, footer)
        if numbered:
            canvas.drawRightString(MARGIN + WIDTH, 32, f"Page {canvas.getPageNumber()}")
        canvas.restoreState()

    frame = Frame(MARGIN, MARGIN + 6, WIDTH, HEIGHT, 0, 0, 0, 0)
    BaseDocTemplate(
        buffer := io.BytesIO(),
        pagesize=A4,
        pageTemplates=[PageTemplate(frames=[frame], onPage=draw_page)],
        title=title,
        author="",
        subject="",
        creator="Efface",
        lang="en",
        initialFontName=REGULAR,
    ).build(flowables)
    return buffer.getvalue()
