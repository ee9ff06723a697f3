"""Validation and normalisation of keys, scopes, subject ids and codes."""

import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

from efface_registry.errors import InvalidInput

DEFAULT_TENANT = "default"
MAX_IDENTIFIER_BYTES = 1024

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ADDRESS = r"[^\s@<>(),;:\"]+@[^\s@<>(),;:\"]*[^\s@<>(),;:\".]"
_ANY_UUID = re.compile(rf"{_UUID}|[0-9a-f]{{32}}", re.IGNORECASE)
_CASE_INSENSITIVE = re.compile(rf"[^@\s]+@[^@\s]+|{_ANY_UUID.pattern}", re.IGNORECASE)
_CASE_INSENSITIVE_IN_SCHEMA_5 = re.compile(rf"[^@\s]+@[^@\s]+|{_UUID}", re.IGNORECASE)
_BARE_ADDRESS = re.compile(_ADDRESS)
# The common case, which has no wrapper and which normalisation only lower-cases.
_PLAIN_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w.-]{0,254}\w", re.ASCII)
_NAMED_ADDRESS = re.compile(r"(?P<name>[^<>]*)<(?P<address>[^<>]*@[^<>]*)>")
_ID_PREFIX = re.compile(r"(?:user|smtp|e-?mail|urn:uuid):\s*", re.IGNORECASE)
_SPACED_AT_SIGN = re.compile(r" ?(?:[@\uff20]|%40) ?")
_QUOTES = "'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_MAILTO_URL = re.compile(r"mailto:([^?]*)(?:\?.*)?", re.IGNORECASE)
_ADDRESS_AMONG_TEXT = re.compile(r"(?=.*\w@[\w-]+\.\w).*(?:[\s<>(),;\"]|\.$)", re.DOTALL)
_KIND = re.compile(r"[a-z][a-z0-9_-]{0,63}")
_CODE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/#-]{0,63}")
# The last three are invisible, and are often copied from web pages and spreadsheets.
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
# Soft hyphens and bidirectional controls, which mail clients put around and inside addresses.
_INVISIBLE = (
    "\u00ad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e"
    "\u2060\u2066\u2067\u2068\u2069\ufeff"
)
_SEPARATORS_TO_HYPHENS = str.maketrans("._:/#", "-----")
_MIN_EMBEDDED_ID_LENGTH = 6
_TYPE_PREFIX = "\x1f"  # It is one of `_BLANKS`, so no normalised id starts with it.
_DELETE_INVISIBLE = str.maketrans("", "", _INVISIBLE)


def check_text(text: object, field: str, max_bytes: int) -> str:
    """Return `text` if Postgres can store it. Its own error message would quote the text."""
    if not isinstance(text, str):
        raise InvalidInput(f"{field} must be a string, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidInput(f"{field} holds a NUL character")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        size = None  # Raised outside this block: the original error holds the whole text.
    if size is None:
        raise InvalidInput(f"{field} holds a lone surrogate, which is not valid Unicode")
    if size > max_bytes:
        raise InvalidInput(f"{field} is longer than {max_bytes:,} bytes")
    return text


def check_key(key: object, field: str = "key") -> str:
    checked = check_text(key, field, MAX_IDENTIFIER_BYTES)
    if not checked.strip(_BLANKS):
        raise InvalidInput(f"{field} is blank")
    return checked


def ignores_case(subject: str) -> bool:
    """Return whether `subject` is an e-mail address or a UUID, with or without hyphens."""
    return _CASE_INSENSITIVE.fullmatch(subject) is not None


def is_email_address(text: str) -> bool:
    """Return whether `text` is exactly one bare e-mail address."""
    return _BARE_ADDRESS.fullmatch(text) is not None


def is_plain_address(text: str) -> bool:
    """Return whether `text` is an ASCII address, which normalisation only lower-cases."""
    return _PLAIN_ADDRESS.fullmatch(text) is not None


def unwrap_subject(text: str) -> str:
    """Return the id inside `text`, without blanks, invisible characters or wrappers.

    The wrappers of an address or a UUID are `Name <address>`, `mailto:`, the prefixes in
    `_ID_PREFIX`, quotation marks and braces. Any other text is only trimmed.
    """
    if _PLAIN_ADDRESS.fullmatch(text):
        return text
    text = text.strip(_BLANKS + _INVISIBLE)
    if len(text) < 32 and not _SPACED_AT_SIGN.search(text):
        return text
    inner = text.translate(_DELETE_INVISIBLE).strip(_QUOTES)
    if prefix := _ID_PREFIX.match(inner):
        inner = inner[prefix.end() :]
    if inner.startswith("{") and inner.endswith("}"):
        inner = inner[1:-1]
    if named := _NAMED_ADDRESS.fullmatch(inner):
        address = named["address"].strip()
        # A display name may repeat the address. Another address in it names a second person.
        if all(
            other.strip("'").lower() == address.lower().removeprefix("mailto:")
            for other in _BARE_ADDRESS.findall(named["name"])
        ):
            inner = address
    if url := _MAILTO_URL.fullmatch(inner):
        inner = unquote(url[1]).strip()
    if not is_email_address(inner) and "." in _SPACED_AT_SIGN.split(inner)[-1]:
        inner = _SPACED_AT_SIGN.sub("@", inner)
    return inner if is_email_address(inner) or _ANY_UUID.fullmatch(inner) else text


def normalise_subject(subject: object, field: str = "subject") -> str:
    """Return the normal form of a person's id, which every interface stores and shows.

    The id is unwrapped and NFC-normalised, and an address or UUID is lower-cased. The hyphens of
    a UUID and the encoding of a domain are preserved: see `get_subject_spellings`.

    Raises InvalidInput, naming `field`, if the id is blank or has other text beside an address.
    """
    if isinstance(subject, str) and _PLAIN_ADDRESS.fullmatch(subject):
        return subject.lower()
    text = unwrap_subject(check_key(subject, field))
    if not text:
        raise InvalidInput(f"{field} is blank")
    if "@" in text and _ADDRESS_AMONG_TEXT.match(text):
        raise InvalidInput(f"{field} has other text beside an e-mail address: give one id alone")
    return _fold_subject(text)


def _fold_subject(subject: str) -> str:
    return unicodedata.normalize("NFC", subject.lower() if ignores_case(subject) else subject)


def get_subject_spellings(subject: str) -> tuple[str, ...]:
    """Return every normal form of the normalised `subject`, with the canonical one first.

    A UUID has two (with hyphens, then without), and so has an address with an internationalised
    domain (Unicode, then punycode). Any other id has one.
    """
    if "@" in subject:
        local_part, _, domain = subject.rpartition("@")
        if domain.isascii() and "xn--" not in domain:
            return (subject,)
        import idna

        try:
            punycode = idna.encode(domain, uts46=True).decode()
            domains = (idna.decode(punycode), punycode, domain)
        except UnicodeError:
            return (subject,)
        return tuple(dict.fromkeys(f"{local_part}@{spelling}" for spelling in domains))
    if len(subject) in (32, 36) and _ANY_UUID.fullmatch(subject):
        digits = subject.replace("-", "")
        return "-".join(
            (digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])
        ), digits
    return (subject,)


def get_canonical_subject(subject: str) -> str:
    """Return the spelling of the normalised `subject` that is digested and compared.

    An address or a UUID identifies one person under any type, so its type is dropped.
    """
    id_type, value = split_subject(subject)
    return subject if id_type and not ignores_case(value) else get_subject_spellings(value)[0]


def qualify_subject(id_type: str, value: str) -> str:
    """Return the name of the subject whose id of the type `id_type` is the normalised `value`."""
    return f"{_TYPE_PREFIX}{id_type}:{value}"


def is_integer_subject(subject: str) -> bool:
    """Return whether the id in the name `subject` is an integer, which applications may reuse."""
    return split_subject(subject)[1].removeprefix("-").isdecimal()


def split_subject(subject: str) -> tuple[str | None, str]:
    """Return the type that qualifies the name `subject`, or None, and its id."""
    if not subject.startswith(_TYPE_PREFIX):
        return None, subject
    id_type, _, value = subject[1:].partition(":")
    return id_type, value


def normalise_schema_5_subject(subject: str) -> str:
    """Return the form under which schema 5 stored `subject`: trimmed, and never unwrapped."""
    text = subject.strip(_BLANKS)
    is_folded = _CASE_INSENSITIVE_IN_SCHEMA_5.fullmatch(text)
    return unicodedata.normalize("NFC", text.lower() if is_folded else text)


def normalise_scope(scope: object, field: str = "scope") -> str:
    """Return `kind:name`, with the name of a `user` scope normalised as a subject."""
    kind, colon, name = check_key(scope, field).partition(":")
    if not colon or not _KIND.fullmatch(kind):
        raise InvalidInput(f"{field} must be kind:name, with a lower-case kind such as user or org")
    normalise_name = normalise_subject if kind == "user" else check_key
    return f"{kind}:{normalise_name(name, f'the name in {field}')}"


def get_scope_subject(scope: str) -> str | None:
    """Return the person whom every record in `scope` is about. Its name may be a legacy one."""
    return _fold_subject(unwrap_subject(scope[5:])) if scope.startswith("user:") else None


def check_code(code: object, field: str = "reason") -> str:
    """Return `code` if it is a valid code. The permanent ledger accepts no free text."""
    if not isinstance(code, str) or not _CODE.fullmatch(code):
        raise InvalidInput(
            f"{field} must be a code or case reference, such as CASE-2041: "
            "up to 64 letters, digits and . _ : / # -"
        )
    return code


def reject_personal_code(code: str | None, field: str, subjects: Iterable[str | None]) -> None:
    """Raise InvalidInput if `code` is one of the normalised `subjects`, or has one as a part.

    The ledger keeps codes for ever. An id of under six characters may be a part by chance.
    """
    if code is None:
        return
    folded_code = code.lower()
    padded_code = f"-{folded_code.translate(_SEPARATORS_TO_HYPHENS)}-"
    for subject in filter(None, subjects):
        for spelling in get_subject_spellings(split_subject(subject)[1]):
            if (folded := spelling.lower()) in folded_code and (
                folded == folded_code
                or (
                    len(folded) >= _MIN_EMBEDDED_ID_LENGTH
                    and f"-{folded.translate(_SEPARATORS_TO_HYPHENS)}-" in padded_code
                )
            ):
                raise InvalidInput(
                    f"{field} holds the person's id, which the ledger would keep for ever: "
                    "give a reference that does not identify them, such as a ticket number"
                )
