"""Converts any text to ReportLab markup in which every character is visible and none is markup."""

import io
import threading
import unicodedata
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

import pymupdf_fonts
import regex
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont, shapeStr

REGULAR, BOLD = "Efface-Regular", "Efface-Bold"
RENDER_LOCK = threading.Lock()
"""ReportLab's fonts are global, and subsetting one is not thread-safe."""

# FiraGO has Latin, Greek, Cyrillic, Arabic, Hebrew, Devanagari, Georgian and Thai.
_BUNDLED_FONTS = {REGULAR: "figo", BOLD: "figbo"}
# Words of one script whose glyphs join or change order. Digits always run from left to right.
_COMPLEX_RUN = regex.compile(
    "|".join(
        rf"(?:[\p{{{script}}}&&\D]\p{{M}}*(?:[ _]+(?=\p{{{script}}}))?)+"
        for script in ("Arabic", "Hebrew", "Devanagari", "Thai")
    ),
    regex.VERSION1,
)
_FALLBACK_FONT_PATHS = (
    "/usr/share/fonts/truetype/wqy/wqy-microhei.ttc",
    "/usr/share/fonts/wqy-microhei/wqy-microhei.ttc",
    "/usr/share/fonts/truetype/droid/DroidSansFallbackFull.ttf",
    "/System/Library/Fonts/Supplemental/Arial Unicode.ttf",
)


@cache
def load_fonts() -> dict[str, TTFont]:
    """Register and return the bundled fonts."""
    fonts = {
        name: TTFont(name, io.BytesIO(pymupdf_fonts.myfont(code)))
        for name, code in _BUNDLED_FONTS.items()
    }
    for font in fonts.values():
        registerFont(font)
    return fonts


@cache
def _load_fallback_fonts() -> list[TTFont]:
    """Register and return the installed fonts for Chinese, Japanese and Korean."""
    fonts = []
    for path in filter(Path.is_file, map(Path, _FALLBACK_FONT_PATHS)):
        with suppress(TTFError, OSError):
            registerFont(font := TTFont(f"Efface-{path.stem.replace(' ', '')}", str(path)))
            fonts.append(font)
    return fonts


def to_markup(text: str) -> str:
    """Escape `text`. A control character, or one that no font has, appears as `[U+XXXX]`."""
    parts: list[str] = []
    for font_name, run in groupby(unicodedata.normalize("NFC", text), _select_font):
        if font_name is None:
            parts += (f"[U+{ord(character):04X}]" for character in run)
        elif font_name == REGULAR:
            parts.append(escape(_COMPLEX_RUN.sub(_shape_run, "".join(run))))
        else:
            parts.append(f'<font name="{font_name}">{escape("".join(run))}</font>')
    return "".join(parts)


def _shape_run(match: regex.Match[str]) -> str:
    """Return the run's glyphs in visual order. ReportLab's own `shaping` style corrupts words
    that mix fonts, and reverses the digits beside right-to-left text."""
    return str(shapeStr(match[0], REGULAR, 10))


def _select_font(character: str) -> str | None:
    if unicodedata.category(character) in ("Cc", "Cf", "Co", "Cs", "Cn", "Zl", "Zp"):
        return None
    if ord(character) in load_fonts()[REGULAR].face.charToGlyph:
        return REGULAR
    fonts = (font for font in _load_fallback_fonts() if ord(character) in font.face.charToGlyph)
    return next((font.fontName for font in fonts), None)
