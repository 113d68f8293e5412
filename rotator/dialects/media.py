"""Converts images, audio, video and files between the forms that the dialects use."""

import base64
import mimetypes
import posixpath

from rotator.dialects.form import Media, MediaKind, Text
from rotator.dialects.reading import UnfitError, malformed

PDF = "application/pdf"
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-yaml", "application/yaml")
_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_EXTENSIONS = mimetypes.types_map | {".webp": "image/webp", ".md": "text/markdown", ".wav": "audio/wav"}
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}


def kind_of(mime: str) -> MediaKind:
    return _KINDS.get(mime.partition("/")[0], "document")


def guess_mime(name: str) -> str:
    """Returns the MIME type for the extension of a file name or URL, or "" if it is unknown."""
    return _EXTENSIONS.get(posixpath.splitext(name.partition("?")[0])[1].lower(), "")


def inline(mime: str, data: str, where: str, name: str = "") -> Media | Text:
    """Returns the part for base64 data. A plain-text file becomes text, which every model takes."""
    if not mime.startswith(_TEXT_TYPES):
        return Media(kind_of(mime), where, mime, data, name=name)
    try:
        content = base64.urlsafe_b64decode(data + "==")
    except ValueError:
        raise malformed(where, "base64") from None
    return document_text(content.decode(errors="replace"), name)


def document_text(text: str, title: str) -> Text:
    return Text(f"{title}\n\n{text}" if title else text)


def located(address: str, kind: MediaKind, where: str, name: str = "") -> Media | Text:
    """Returns the part for a data URL, a web address, or the bare base64 that OpenAI allows for a file."""
    if address.startswith("data:"):
        header, _, data = address.partition(",")
        if not header.endswith(";base64"):
            raise malformed(where, "a data URL in base64")
        mime = header.removeprefix("data:").partition(";")[0].lower()
        return inline(mime, data, where, name)
    if address[:8].lower().startswith(("http://", "https://")):
        mime = guess_mime(address)
        return Media(kind_of(mime) if mime and kind == "document" else kind, where, mime, url=address, name=name)
    if kind == "document" and address and ":" not in address[:16]:
        return inline(guess_mime(name) or PDF, address, where, name)
    raise stored_file(where)


def stored_file(where: str) -> UnfitError:
    """Returns the error for a reference to a file that only another provider can read."""
    return UnfitError(where, "a file that is stored with another provider")


def unfit(media: Media) -> UnfitError:
    """Returns the error for media that the target cannot take."""
    described = media.mime[:64] or media.kind
    return UnfitError(media.where, f"{described} given as a URL" if media.url else described)


def address_of(media: Media) -> str:
    """Returns the media's URL, or a data URL if it is inline."""
    return media.url or f"data:{media.mime};base64,{standard_base64(media)}"


def standard_base64(media: Media) -> str:
    """Returns the data in standard base64. Google's SDKs send the URL-safe alphabet, which other providers refuse."""
    data = media.data.replace("-", "+").replace("_", "/")
    return data + "=" * (-len(data) % 4) if "\n" not in data else data


def file_name(media: Media) -> str:
    """Returns the file's name, or makes one up, because OpenAI requires a name with each file."""
    extension = next((suffix for suffix, mime in _EXTENSIONS.items() if mime == media.mime), "")
    return media.name or f"document{extension}"


def audio_format(media: Media) -> str:
    subtype = media.mime.partition("/")[2]
    return _AUDIO_FORMATS.get(subtype, subtype)


def audio_mime(audio_format: str) -> str:
    return "audio/mpeg" if audio_format == "mp3" else f"audio/{audio_format}"
