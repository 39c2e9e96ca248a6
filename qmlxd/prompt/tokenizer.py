"""Encodes and decodes text, and keeps users' text from becoming control tokens.

Before a message goes into the chat template, each control token in it is broken by a lone surrogate, which no
parsed request can hold. The template cannot see the token, and `encode` spells it out as text.
An image goes through the template in the same way, as a placeholder that no request can forge.
"""

import re
import threading
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from cachetools import LRUCache

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import INVISIBLE
from qmlxd.core.images import ImageConfig, ImageGrid
from qmlxd.core.tokens import IMAGE, NO_TOKENS, Tokens, placeholder_ids, with_images_shrunk
from qmlxd.core.units import MiB
from qmlxd.prompt import fim

AS_TEXT = "\udc00"  # inside a control token that must be spelled out
AS_TOKEN = INVISIBLE  # inside one that is only hidden from the template
IMAGE_MARK = "\udc03"  # on both sides of a placeholder
_IMAGE_AS_TEXT = "[image]"
_CACHE_BYTES = 16 * MiB
_BYTES_OF_AN_ENTRY = 300  # beside its text and tokens
_SLICE_CHARACTERS = 2**20
_BATCH_CHARACTERS = 2**16
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_LOOKS_LIKE_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\uff5c\S+\uff5c")
_MAX_CONTROL_CHARACTERS = 64

# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(_UNPRINTABLE)}


def placeholder(grid: ImageGrid) -> str:
    """Return the text that stands for an image until it is encoded."""
    return f"{IMAGE_MARK}{grid.digest}:{grid.tokens}{IMAGE_MARK}"


def _tokens_of(placeholder: str) -> Tokens:
    digest, _, count = placeholder.partition(":")
    return placeholder_ids(digest, int(count))


def _any_of(texts: Iterable[str]) -> str:
    """Build a pattern that matches any of these texts, the longest first. With none, it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _slices(text: str) -> Iterator[str]:
    """Cut a huge text, between words if it has any, because tokenising takes 200 bytes a character."""
    start = 0
    while start < len(text):
        end = start + _SLICE_CHARACTERS
        gap = _BETWEEN_WORDS.search(text, end, end + _SLICE_CHARACTERS // 8)
        if gap:
            end = gap.start()
        yield text[start:end]
        start = end


def _batches(texts: list[str]) -> Iterator[list[str]]:
    """Group texts into batches of a bounded size. At most one text of a batch is cut short."""
    batch: list[str] = []
    size = 0
    for text in texts:
        for start in range(0, len(text), _BATCH_CHARACTERS):
            batch.append(text[start : start + _BATCH_CHARACTERS])
            size += len(batch[-1])
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
    yield batch


def _groups(pieces: list[str]) -> Iterable[list[str]]:
    """Group whole pieces into batches of about one slice."""
    groups: dict[int, list[str]] = {}
    characters = 0
    for piece in pieces:
        characters += len(piece)
        groups.setdefault(characters // _SLICE_CHARACTERS, []).append(piece)
    return groups.values()


def _is_control(token: Any, markers: list[str], template: str) -> bool:
    """Whether one of the tokenizer's added tokens is a control token."""
    text = token.content
    if token.special or text in markers or _LOOKS_SPECIAL.fullmatch(text):
        return len(text) > 1
    return bool(_LOOKS_LIKE_MARKUP.fullmatch(text)) and text in template


def _cut_points(controls: Iterable[str], added: dict[str, Any]) -> list[str]:
    """List the control tokens before which a text can be cut without changing its tokens."""
    everything = "\0".join(added)
    cuts = []
    for text in controls:
        token = added[text]
        depends_on_neighbours = token.lstrip or token.normalized or token.single_word
        is_part_of_another = everything.count(text) > 1
        if not depends_on_neighbours and not is_part_of_another:
            cuts.append(text)
    return cuts


def _broken(token: str, own: Container[str]) -> str:
    """Escape a control token. The model's `own` markers will still be encoded as tokens."""
    breaker = AS_TOKEN if token in own else AS_TEXT
    return token[0] + breaker + token[1:]


def _second_encoder(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Make a tokenizer that encodes as this one does. They share the vocabulary, which is slow to copy and large."""
    second = tokenizers.Tokenizer(backend.model)
    second.normalizer = backend.normalizer
    second.pre_tokenizer = backend.pre_tokenizer
    second.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return second


class _EncodedPiece(NamedTuple):
    tokens: Tokens
    size: int


class _EncodeCache:
    """An LRU cache from pieces of text to their tokens. Its lock guards it, for any thread."""

    def __init__(self) -> None:
        self._entries: LRUCache[str, _EncodedPiece] = LRUCache(_CACHE_BYTES, lambda entry: entry.size)
        self._lock = threading.Lock()

    def lookup(self, pieces: list[str]) -> dict[str, Tokens]:
        with self._lock:
            return {piece: self._entries[piece].tokens for piece in pieces if piece in self._entries}

    def add(self, pieces: dict[str, Tokens]) -> None:
        with self._lock:
            for piece, tokens in pieces.items():
                size = len(piece) + tokens.nbytes + _BYTES_OF_AN_ENTRY
                if size < _CACHE_BYTES // 4:
                    self._entries[piece] = _EncodedPiece(tokens, size)


class Tokenizer:
    """Wraps a Hugging Face tokenizer with escaping and a cache. Any thread may call it."""

    def __init__(self, hf_tokenizer: Any, output_format: OutputFormat, images: ImageConfig | None = None) -> None:
        self.hf_tokenizer = hf_tokenizer
        self._image_start, self._image_end = images.markers if images else ("", "")
        added = hf_tokenizer.added_tokens_decoder
        adapter = output_format.template_adapter
        markers = [*output_format.markers, *adapter.reserved]
        self.fim_format = fim.format_of({token.content for token in added.values()})
        fim_tokens = [*self.fim_format.markers, *self.fim_format.ends] if self.fim_format else []
        named = markers + fim_tokens
        self._ids = {
            token.content: number for number, token in added.items() if _is_control(token, named, adapter.source)
        }
        # No special token belongs in a file, and families end the middle with many: padding, a file's or a turn's end.
        self.fim_end_tokens = frozenset(
            number for number, token in added.items() if fim_tokens and _is_control(token, fim_tokens, template="")
        )
        controls = list(self._ids)
        self._control = re.compile(f"({_any_of(controls)})")
        # A marker is broken only once, which would leave the control tokens further inside it whole.
        plain_markers = [marker for marker in markers if not self._control.search(marker)]
        self._hidden = re.compile(_any_of([*controls, *plain_markers]))
        controls_in_markers = self._control.findall(" ".join(output_format.markers))
        self._own = {*output_format.markers, *controls_in_markers} if adapter.markers_stay_tokens else set()
        cuts = _cut_points(controls, {token.content: token for token in added.values()})
        self._cut = re.compile(f"(?={_any_of(cuts)})")
        self._backend = getattr(hf_tokenizer, "backend_tokenizer", None)
        self._plain = self._backend  # the one that spells control tokens out
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._plain = _second_encoder(self._backend)
            self._plain.add_special_tokens(controls)
            self._plain.encode_special_tokens = True
        self._cache = _EncodeCache()
        # A token is decoded behind this one, because a tokenizer may drop a space at the very start.
        self._lead_token = self._encode_all(["a"], plain=False)[0][-1]
        self._lead_text = self._decode([self._lead_token])
        self._bytes = {IMAGE: _IMAGE_AS_TEXT.encode()}
        self._longest_token = max(map(len, hf_tokenizer.get_vocab()))

    def escape(self, value: Any, assistant: bool = False) -> Any:
        """Break the control tokens in every string of a JSON value. A model's own markers stay tokens."""
        if isinstance(value, str):
            own = self._own if assistant else ()
            return self._hidden.sub(lambda found: _broken(found[0], own), value)
        if isinstance(value, dict):
            return {self.escape(key, assistant): self.escape(item, assistant) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, assistant) for item in value]
        return value

    def without_controls(self, text: str) -> str:
        """Replace each control token in a template's text with a line break."""
        return self.unescaped(self._control.sub("\n", text))

    def last_control(self, text: str) -> str:
        """Return the control token that a text ends with, or an empty string."""
        *between, rest = self._control.split(text[-_MAX_CONTROL_CHARACTERS:])
        return between[-1] if between and not rest else ""

    def unescaped(self, text: str) -> str:
        """Remove escapes and image placeholders, giving the text that `decode` would."""
        between_images = text.replace(AS_TEXT, "").replace(AS_TOKEN, "").split(IMAGE_MARK)[::2]
        return (self._image_start + _IMAGE_AS_TEXT + self._image_end).join(between_images)

    def encode(self, text: str) -> Tokens:
        """Encode a rendered prompt. Only the pieces that are not cached are tokenised."""
        first, *rest = text.split(IMAGE_MARK)
        parts = [self._encode_text(first)]
        for image, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [
                self._encode_text(self._image_start),
                _tokens_of(image),
                self._encode_text(self._image_end + after),
            ]
        return np.concatenate(parts)

    def _encode_text(self, text: str) -> Tokens:
        pieces: list[str] = []
        for between_cuts in self._cut.split(text.replace(AS_TOKEN, "")):
            pieces += _slices(between_cuts)
        known = self._cache.lookup(pieces)
        new = self._tokenise([piece for piece in dict.fromkeys(pieces) if piece not in known])
        self._cache.add(new)
        known |= new
        return np.concatenate([NO_TOKENS, *(known[piece] for piece in pieces)])

    def _tokenise(self, pieces: list[str]) -> dict[str, Tokens]:
        tokens = {piece: self._spell_out(piece) for piece in pieces if AS_TEXT in piece}
        ordinary = [piece for piece in pieces if piece not in tokens]
        for group in _groups(ordinary):
            for piece, ids in zip(group, self._encode_all(group, plain=False), strict=True):
                tokens[piece] = np.array(ids, np.uint32)
        return tokens

    def min_num_tokens(self, texts: list[str], enough: int) -> int:
        """Return a lower bound on the tokens of these texts. Counting stops soon after `enough`."""
        by_length = sum(map(len, texts)) // self._longest_token
        if by_length > enough:
            return by_length
        count = 0
        between_images = [part for text in texts for part in text.split(IMAGE_MARK)[::2]]
        for batch in _batches(between_images):
            clean = list(map(self.unescaped, batch))
            count += sum(map(len, self._encode_all(clean, plain=False)))
            count -= self._longest_token  # a cut may have broken one token into its characters
            if count > enough:
                break
        return max(count, by_length)

    def encode_raw(self, text: str) -> Tokens:
        """Encode a prompt that takes no template: special tokens are parsed, and the model's BOS is added."""
        return self._with_bos(self.encode(text))

    def encode_fim(self, prefix: str | list[int], suffix: str) -> Tokens:
        """Encode a prompt to fill in the middle. Control tokens in either text are spelled out."""
        assert self.fim_format
        prefix_tokens = self._encode_plain(prefix) if isinstance(prefix, str) else prefix
        # SentencePiece puts a space before a text. Code Llama and Codestral had it before the prefix alone.
        lead = "\0" if self.token_bytes(self._encode_plain("a")[0]).startswith(b" ") else ""
        suffix_tokens = self._encode_plain(lead + suffix)[len(self._encode_plain(lead)) :]
        after = {self.fim_format.prefix: prefix_tokens, self.fim_format.suffix: suffix_tokens}
        ids = []
        for marker in self.fim_format.markers:
            ids += [self._ids[marker], *after.get(marker, ())]
        return self._with_bos(np.array(ids, np.uint32))

    def _encode_plain(self, text: str) -> list[int]:
        """Encode with no control tokens, and past the cache, from which keystrokes would push the agents' prompts."""
        return [token for piece in _slices(text) for token in self._encode_all([piece], plain=True)[0]]

    def _with_bos(self, tokens: Tokens) -> Tokens:
        bos = self.hf_tokenizer.bos_token_id
        model_adds_bos = self.hf_tokenizer.encode("a")[0] == bos
        if model_adds_bos and bos not in tokens[:1]:
            return np.concatenate([np.array([bos], np.uint32), tokens])
        return tokens

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to the text, which may be part of a character."""
        data = self._bytes.get(token)
        if data is None:
            data = self._find_bytes(token)
            self._bytes[token] = data
        return data

    def _find_bytes(self, token: int) -> bytes:
        text = self._decode([self._lead_token, token]).removeprefix(self._lead_text)
        if "\ufffd" in text:  # part of a character
            piece = self.hf_tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def decode(self, tokens: Tokens) -> str:
        return b"".join(map(self.token_bytes, with_images_shrunk(tokens).tolist())).decode(errors="replace")

    def _decode(self, tokens: list[int]) -> str:
        decoder = self._backend or self.hf_tokenizer
        return str(decoder.decode(tokens, skip_special_tokens=False))

    def _encode_all(self, texts: list[str], plain: bool) -> list[list[int]]:
        backend = self._plain if plain else self._backend
        if backend:  # a batch call releases the GIL
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.hf_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=plain) for text in texts]

    def _spell_out(self, piece: str) -> Tokens:
        """Encode a piece in which the template's control tokens stay tokens, and escaped ones become text."""
        parts = self._control.split(piece)
        controls = parts[1::2]
        texts = [part.replace(AS_TEXT, "") for part in parts[::2]]
        ids, *after_each = self._encode_all(texts, plain=True)
        for control, after in zip(controls, after_each, strict=True):
            ids += [self._ids[control], *after]
        return np.array(ids, np.uint32)
