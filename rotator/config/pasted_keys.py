"""Extracts keys from pasted text, such as a key file, a list, notes or a spreadsheet's rows.

The dashboard, the admin API and `rotator keys add` all use it. No note or error here quotes the text.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import orjson

from rotator.config.key_shapes import PREFIX, PROVIDER_BY_PREFIX, Likeness, issuer, likeness, why_not_a_key
from rotator.config.variables import is_known, provider_of_key
from rotator.errors import ConfigError

MAX_KEYS = 10_000  # in one edit
MAX_TEXT_BYTES = 4 * 2**20
MAX_LINES = 5 * MAX_KEYS
MAX_LINES_NAMED = 20  # in one note

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad"))
_QUOTES = dict.fromkeys(map(ord, "`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"), '"')
_COMMENT = re.compile(r"""(?:^|(?<=[ ,;"']))(?:#(?!\d{1,4}\b)|// |/\*|<!--)|^(?://|;(?!;)|-- |(?i:rem) )""")
_BULLET = re.compile(rf"^(?:\d{{1,3}}[.)]|[•\u2013\u2014]|[-*+](?={PREFIX.pattern}))")
_BOLD = re.compile(r"(?<![\w*-])\*\*([\w.-]+)\*\*(?![\w*])")
_WORD = re.compile(r"""[^ ,;|"'()\[\]{}<>\uff0c\uff1b\u3001]+""")
_NAMED = re.compile(r"(?:\$env:)?(?P<name>[\w.@-]+)[=:](?!=|//)(?P<value>.*)")
_ONE_VALUE = re.compile(r"""(?:export )?(?P<name>\w+)= ?(?P<quote>["']?)(?P<value>[^ ,;"'\[][^ ,;"']*)(?P=quote) ?""")
_OTHER_SETTING = re.compile(r"^(PROXY|ROTATOR)_|(^|_)(PASSWORD|ID|URL|BASE|ENDPOINT|MODELS?|VERSION|ACCESS_KEY)$")
_PLAIN_NAME = re.compile(r"[^_]*|(MY_)?(API_)?(KEY|TOKEN)S?_?\d*")
_DECORATION = re.compile(r"[\W\d]+|bearer|export", re.IGNORECASE)
_FOREIGN = "the value of another provider's key or of another setting"
_NO_KEY = "nothing that looks like a key"


class PastedKeys(NamedTuple):
    """The distinct keys of a text, and a note for each kind of line that was skipped."""

    keys: list[str]
    notes: list[str]


class _Word(NamedTuple):
    """A word of a line, with the name that it is assigned to, if any."""

    text: str
    name: str
    likeness: Likeness


def read_keys(given: object, provider: str, in_use: Collection[str] = ()) -> PastedKeys:
    """Reads a provider's keys from a text or a list of texts. Raises ConfigError if there is none.

    A key that is `in_use` already is recognised whatever it looks like.
    """
    unit, texts = _lines(given)
    if len(texts) > MAX_LINES:
        raise ConfigError(f"The input has more than {MAX_LINES:,} {unit}s. It should hold only keys.")
    lines = {number: _split(text, in_use) for number, text in enumerate(texts, 1) if text.strip()}
    every_word = [word for words, _ in lines.values() for word in words]
    named = {provider_of_key(name) for name in {word.name for word in every_word}}
    # If the text has any UUID or provider-issued key, words that look less like a key are headings or labels.
    least = Likeness.UUID if any(word.likeness >= Likeness.UUID for word in every_word) else Likeness.CHOSEN

    keys: dict[str, None] = {}
    skipped: dict[str, list[int]] = defaultdict(list)
    for number, (words, comment) in lines.items():
        own = [word for word in words if not _is_foreign(word, provider, named)]
        best = max([least, *(word.likeness for word in own)])
        is_prose = best is Likeness.CHOSEN and any(word.likeness is Likeness.NONE for word in own)
        taken = [] if is_prose else [word for word in own if word.likeness is best]
        keys |= dict.fromkeys(word.text for word in taken)
        for reason in _reasons(words, set(own), set(taken), comment):
            skipped[reason].append(number)

    notes = [_note(unit, numbers, reason) for reason, numbers in skipped.items()]
    if _NO_KEY in skipped and not keys:
        notes.append(f"Give a key of an unusual form as {provider.upper()}_API_KEY=value.")
    if not 0 < len(keys) <= MAX_KEYS:
        raise ConfigError(" ".join([f"Give between 1 and {MAX_KEYS:,} keys.", *notes]))
    return PastedKeys(list(keys), notes)


def _lines(given: object) -> tuple[str, list[str]]:
    """Splits the input into lines or list items. Returns "line" or "item", for use in notes, and the parts."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ConfigError("The keys must be a list of strings, or one string.")
    if sum(map(len, texts)) + len(texts) > MAX_TEXT_BYTES:
        raise ConfigError(f"The input is larger than {MAX_TEXT_BYTES // 2**20} MB. It should hold only keys.")
    if isinstance(given, str):
        with contextlib.suppress(orjson.JSONDecodeError):
            listed = orjson.loads(given.translate(_INVISIBLE))
            if isinstance(listed, list) and all(isinstance(text, str) for text in listed):
                return "item", listed
        return "line", re.split(r"\r\n|\r|\n", given)
    return "item", texts


def _split(line: str, in_use: Collection[str]) -> tuple[list[_Word], str]:
    """Returns the words of a line, and its comment."""
    line = " ".join(line.translate(_INVISIBLE | _QUOTES).split())
    if line in in_use:
        return [_Word(line, "", Likeness.ISSUED)], ""
    line = re.sub(r"""["']? =|["'](?==)""", "=", line)
    start = found.start() if (found := _COMMENT.search(line)) else len(line)
    content, comment = _BULLET.sub("", line[:start]), line[start:]
    # NAME_API_KEY=value declares the value to be a key, so it need not look like one.
    if (found := _ONE_VALUE.fullmatch(content)) and "_API_KEY" in (name := found["name"].upper()):
        return [
            _Word(found["value"], name, Likeness.NONE if why_not_a_key(found["value"]) else Likeness.ISSUED)
        ], comment
    return list(_words(content)), comment


def _words(content: str) -> Iterator[_Word]:
    name = ""
    for text in _WORD.findall(re.sub(r"""["'] ?:""", ": ", _BOLD.sub(r"\1", content))):
        if (found := _NAMED.fullmatch(text)) and likeness(found["name"]) < Likeness.UUID:
            name, text = found["name"].upper(), found["value"]
        text = text if text.endswith("..") else text.rstrip(".:\\")
        if text and not _DECORATION.fullmatch(text):
            yield _Word(text, name, likeness(text))


def _is_foreign(word: _Word, provider: str, named: set[str | None]) -> bool:
    """True if the word's name or prefix shows it to be another secret, which must not be sent to this provider.

    `named` is the set of providers that have a key variable anywhere in the text.
    """
    owner = provider_of_key(word.name)
    if owner == provider:
        return False
    if provider in PROVIDER_BY_PREFIX.values() and issuer(word.text) not in (None, provider):
        return True
    if not word.name:
        return False
    if owner == "openai":  # OpenAI's SDK reads this name for any compatible server
        return provider in named and is_known(provider)
    if _OTHER_SETTING.search(word.name) or (owner and is_known(owner)):
        return True
    # A text with a key variable for this provider is a whole key file, and its other secrets belong to other programs.
    return bool(named & {provider, "openai"}) and not (_PLAIN_NAME.fullmatch(word.name) or PREFIX.match(word.text))


def _reasons(words: list[_Word], own: set[_Word], taken: set[_Word], comment: str) -> list[str]:
    """Returns why a line yielded no key, or why words on it that might be keys were skipped."""
    left = [word for word in words if word not in taken]
    reasons = [why_not_a_key(word.text) if word in own else _FOREIGN for word in left]
    if taken:  # a name or an address beside a key is only a label, and needs no note
        reasons = [
            reason or "a word that looks less like a key than the one beside it"
            for word, reason in zip(left, reasons, strict=True)
            if word.likeness >= Likeness.UUID or PREFIX.match(word.text)
        ]
    if any(word.likeness >= Likeness.UUID for word in _words(comment.lstrip("#/;*"))):
        reasons.append("a key that is commented out")
    if not (any(reasons) or taken or (comment and not words)):
        return [_NO_KEY]
    return list(dict.fromkeys(filter(None, reasons)))


def _note(unit: str, numbers: list[int], reason: str) -> str:
    named = ", ".join(map(str, numbers[:MAX_LINES_NAMED]))
    more = f" and {len(numbers) - MAX_LINES_NAMED:,} more" if len(numbers) > MAX_LINES_NAMED else ""
    return f"Skipped in {unit}{'s' if len(numbers) > 1 else ''} {named}{more}: {reason}."
