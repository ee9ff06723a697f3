"""A PDF that carries a certificate's JWS, and a signature of the whole file.

The signature is Ed25519, in hexadecimal, in the document information entry `/EffaceSignature`. It
signs `_SIGNATURE_CONTEXT` and the SHA-256 of the file with that entry's digits replaced by zeros.
"""

import hashlib
import io
import re

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pypdf import PdfReader, PdfWriter

from efface_registry.errors import EffaceError, InvalidInput, SetupError

ATTACHMENT_NAME = "certificate.jws"
MAX_PDF_BYTES = 8 * 2**20

_SIGNATURE_CONTEXT = b"efface certificate pdf\0"  # No JWS signing input has a null byte.
_PLACEHOLDER = b"0" * 128
_SIGNATURE = re.compile(rb"/EffaceSignature \(([0-9a-f]{128})\)")


def sign_pdf(pdf: bytes, certificate: str, private_pem: bytes) -> bytes:
    """Return `pdf` with the JWS `certificate` attached, signed with the key `private_pem`."""
    key = serialization.load_pem_private_key(private_pem, password=None)
    if not isinstance(key, Ed25519PrivateKey):
        raise SetupError("The signing key is not an Ed25519 key")
    writer = PdfWriter(clone_from=io.BytesIO(pdf))
    writer.add_attachment(ATTACHMENT_NAME, certificate.encode())
    writer.add_metadata({"/EffaceSignature": _PLACEHOLDER.decode()})
    writer.write(buffer := io.BytesIO())
    unsigned_pdf = buffer.getvalue()
    [match] = _SIGNATURE.finditer(unsigned_pdf)
    signature = key.sign(_get_signing_input(unsigned_pdf))
    return _replace_signature(match, signature.hex().encode())


def is_unaltered(pdf: bytes, key: Ed25519PublicKey) -> bool:
    """Return whether `key` signed every byte of `pdf`."""
    if (match := _SIGNATURE.search(pdf)) is None:
        return False
    signing_input = _get_signing_input(_replace_signature(match, _PLACEHOLDER))
    try:
        key.verify(bytes.fromhex(match[1].decode()), signing_input)
    except InvalidSignature:
        return False
    return True


def extract_certificate(pdf: bytes) -> str:
    """Return the unverified JWS in `pdf`.

    Raises InvalidInput if `pdf` exceeds MAX_PDF_BYTES, and EffaceError if it carries no JWS.
    """
    if len(pdf) > MAX_PDF_BYTES:
        raise InvalidInput(f"The PDF exceeds the limit of {MAX_PDF_BYTES // 2**20} MiB")
    try:
        attachments = PdfReader(io.BytesIO(pdf)).attachment_list
        attachment = next(item for item in attachments if item.name == ATTACHMENT_NAME)
        return attachment.content.decode("ascii")
    except Exception:  # For malformed input, pypdf also raises many built-in exception types.
        raise EffaceError(
            f"The PDF is damaged, or lacks the attachment {ATTACHMENT_NAME}, as a printed or "
            "scanned copy does. Nothing in it is verified: ask for the original file"
        ) from None


def _replace_signature(match: re.Match[bytes], digits: bytes) -> bytes:
    return match.string[: match.start(1)] + digits + match.string[match.end(1) :]


def _get_signing_input(unsigned_pdf: bytes) -> bytes:
    return _SIGNATURE_CONTEXT + hashlib.sha256(unsigned_pdf).digest()
