"""Implements sentence-transformers' pipeline on ONNX Runtime. Everything here blocks, even importing the module."""

import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from rotator.dialects.vectors import prompt_for
from rotator.errors import BadRequestError, ConfigError, ProviderError
from rotator.transports.model_files import NO_WEIGHTS, WEIGHTS
from rotator.transports.windows import Frame

Floats = NDArray[np.float32]
GROUP_TOKENS = 512  # Larger groups are no faster on a CPU, and keep other callers waiting.
# For each pooling mode: its flag in old configs, and a function of one text's token vectors and 1-based positions.
POOLING: dict[str, tuple[str, Callable[[Floats, range], Any]]] = {
    "cls": ("cls_token", lambda rows, _: rows[0]),
    "max": ("max_tokens", lambda rows, _: rows.max(0)),
    "mean": ("mean_tokens", lambda rows, _: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows, _: rows.sum(0) / len(rows) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda rows, positions: np.average(rows, 0, positions)),
    "lasttoken": ("lasttoken", lambda rows, _: rows[-1]),
}


class Tokenized(NamedTuple):
    """The token ids of some texts, cut to the model's limit."""

    tokens: list[list[int]]
    skip: int  # how many leading tokens pooling leaves out
    cut: list[int]  # the indexes of the texts that did not fit


def _optional_json(path: Path) -> Any:
    """Return the content of a JSON file, or an empty dictionary if the file does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def _normalised(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def _step(module: dict[str, str]) -> str:
    """The short name of one of sentence-transformers' own modules, or the full name of any other."""
    kind = module["type"]
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _unsupported(what: str) -> ConfigError:
    return ConfigError(f"its {what} cannot be computed here. Serve it behind <PROVIDER>_API_BASE.")


class Encoder:
    """One loaded model: its tokenizer and graph, and the prompts, length and pooling that its settings give."""

    def __init__(self, folder: Path, settings: Path) -> None:
        if not (graph := next((folder / name for name in WEIGHTS if (folder / name).exists()), None)):
            raise ConfigError(NO_WEIGHTS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(os.cpu_count() or 1, 8)
        # Spinning workers would take the event loop's core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        self._read_pooling(settings)
        self._read_text_settings(settings)
        # In a quantised graph, or one with no attention mask, the other texts in a batch can change a text's vector.
        # Test for that, and if it happens run one text at a time.
        short, long = self.tokenize(["A test.", "Then 2 longer, quite different words! " * 3], "").tokens
        alone, together = self.run([short], 0, None)[0], self.run([short, long], 0, None)[0]
        self._group_tokens = GROUP_TOKENS if np.abs(alone - together).max() < 1e-4 * alone.std() else 0
        self._width = len(alone)

    def _read_pooling(self, folder: Path) -> None:
        modules = _optional_json(folder / "modules.json")
        steps = [_step(module) for module in modules] or ["Transformer", "Pooling", "Normalize"]
        pooling = {}
        if modules and "Pooling" in steps:
            pooling = json.loads((folder / modules[steps.index("Pooling")]["path"] / "config.json").read_bytes())
        old_modes = [mode for mode, (flag, _) in POOLING.items() if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or old_modes or "mean"
        self._modes = [modes] if isinstance(modes, str) else modes
        self._include_prompt = pooling.get("include_prompt", True)
        self._normalise = steps[-1] == "Normalize"

        # A graph with a sentence_embedding output has pooling and any dense layers built in, and pools the prompt.
        outputs = [node.name for node in self._session.get_outputs()]
        self._pooled = self._include_prompt and "sentence_embedding" in outputs
        usable = ["sentence_embedding"] if self._pooled else ["token_embeddings", "last_hidden_state"]
        self._output = next((name for name in usable if name in outputs), "")
        left_to_us = [step for step in steps if not (self._pooled and step == "Dense")]
        if left_to_us not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise _unsupported(f"modules {steps}")
        if not POOLING.keys() >= set(self._modes):
            raise _unsupported(f"pooling {modes}")
        if not self._output:
            raise _unsupported(f"outputs {outputs}")

    def _read_text_settings(self, folder: Path) -> None:
        model = _optional_json(folder / "config_sentence_transformers.json")
        text = _optional_json(folder / "sentence_bert_config.json")
        words = _optional_json(folder / "tokenizer_config.json")
        if "message" in text.get("modality_config", ()):
            raise _unsupported("chat template")
        if text.get("processing_kwargs"):
            raise _unsupported("processing_kwargs")
        self._prompts: dict[str, str] = model.get("prompts") or {}
        self._default_prompt = model.get("default_prompt_name")
        self._kept_width = model.get("truncate_dim")
        self._lower = text.get("do_lower_case")
        stated = [
            words.get("model_max_length"),
            _optional_json(folder / "config.json").get("max_position_embeddings"),
        ]
        self.limit = text.get("max_seq_length") or min((n for n in stated if 0 < (n or 0) < 1e9), default=512)
        self._side = words.get("truncation_side", "right")
        # Override padding and truncation, since tokenizer.json keeps whatever the last training step used.
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.limit, direction=self._side)

    def check(self, prompt_name: str | None, task: str | None, dimensions: int | None) -> str:
        """Refuse parameters that the model cannot honour, and return the prompt. This does not block."""
        if dimensions is not None and not 0 < dimensions <= self._width:
            raise BadRequestError(f"dimensions must be 1 to {self._width} for this model.", param="dimensions")
        name = prompt_name
        if name is None:
            name = prompt_for(task, self._prompts) or self._default_prompt
        if name is not None and name not in self._prompts:
            known = ", ".join(self._prompts) or "none"
            raise BadRequestError(f"Unknown prompt_name {name!r}. This model has: {known}.", param="prompt_name")
        return self._prompts.get(name or "") or ""

    def tokenize(self, texts: list[str], prompt: str) -> Tokenized:
        """Tokenize each text after the prompt, cut to the model's limit."""
        skip = 0
        if prompt and not self._include_prompt:
            [encoding] = self._encode([prompt])
            skip = len(encoding) - encoding.special_tokens_mask[-1]
        try:
            encodings = self._encode([prompt + text for text in texts])
        except TypeError as error:  # The tokenizer raises this for a lone surrogate.
            raise BadRequestError("An input is not valid Unicode.", param="input") from error
        tokens = [encoding.ids for encoding in encodings]
        if any(len(ids) <= skip for ids in tokens):
            raise BadRequestError("An input has no tokens for this model to embed.", param="input")
        return Tokenized(tokens, skip, [index for index, encoding in enumerate(encodings) if encoding.overflowing])

    def tokenize_piece(self, piece: str) -> list[int]:
        """Return the token ids of a piece of a long text, with no truncation and no special tokens."""
        piece = piece.lower() if self._lower else piece
        # Unlike `encode`, `encode_batch` releases the GIL.
        return list(self._uncut_tokenizer.encode_batch([piece], add_special_tokens=False)[0].ids)

    def frame(self, prompt: str) -> Frame:
        """Return the special tokens and the prompt that surround each window of a long text."""
        [encoding] = self._encode(["a"])
        own = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
        return Frame(encoding.ids[: own[0]], self.tokenize_piece(prompt), encoding.ids[own[-1] + 1 :], self.limit)

    @cached_property
    def _uncut_tokenizer(self) -> Any:
        """A copy of the tokenizer that does not truncate. Threads share the first, so its setting cannot be toggled."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.no_truncation()
        return tokenizer

    def _encode(self, texts: list[str], chars_per_token: int = 64) -> list[Any]:
        # The tokenizer reads a whole text before it truncates. So give it only the end that will be kept, and retry
        # with more if that does not fill the limit.
        size = chars_per_token * self.limit
        parts = [text[:size] if self._side == "right" else text[-size:] for text in texts]
        encodings = self._tokenizer.encode_batch([part.lower() if self._lower else part for part in parts])
        for index, text in enumerate(texts):
            if len(text) > size and not encodings[index].overflowing:
                [encodings[index]] = self._encode([text], chars_per_token * 4)
        return list(encodings)

    def groups(self, tokens: list[list[int]]) -> Iterator[list[int]]:
        """Yield the indexes of texts to run as one batch, so close in length that padding stays under a fifth."""
        group: list[int] = []
        for length, index in sorted((len(ids), index) for index, ids in enumerate(tokens)):
            if group and (length * (len(group) + 1) > self._group_tokens or length > 1.2 * len(tokens[group[0]])):
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def run(self, tokens: list[list[int]], skip: int, dimensions: int | None) -> Floats:
        """Return the vectors of texts that fit the model."""
        return self._shortened(self._full_width(tokens, skip), dimensions)

    def run_window(self, ids: list[int], skip: int) -> Floats:
        """Return the vector of one window of a long text, before any of its dimensions are dropped."""
        return np.asarray(self._full_width([ids], min(skip, len(ids) - 1))[0])

    def finish(self, mean: NDArray[np.float64], dimensions: int | None) -> bytes:
        """Return a long text's packed vector, given the mean of its windows' vectors."""
        rows = mean.astype(np.float32)[None]
        return self._shortened(_normalised(rows) if self._normalise else rows, dimensions).tobytes()

    def _full_width(self, tokens: list[list[int]], skip: int) -> Floats:
        lengths = [len(ids) for ids in tokens]
        ids = np.array([row + [0] * (max(lengths) - len(row)) for row in tokens], np.int64)
        positions = np.indices(ids.shape, np.int64)[1]
        feed = {
            "input_ids": ids,
            "attention_mask": (positions < np.array(lengths)[:, None]).astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": positions,
        }
        try:
            [out] = self._session.run([self._output], {name: feed[name] for name in feed if name in self._inputs})
        except Exception as error:  # The runtime's errors share no narrower base.
            raise ProviderError("The local model failed to run.", detail=str(error)) from error
        rows = out.astype(np.float32, copy=False)
        if not self._pooled:
            rows = np.array([self._pool(row[skip:n], skip) for row, n in zip(rows, lengths, strict=True)])
        return _normalised(rows) if self._normalise else rows

    def _shortened(self, rows: Floats, dimensions: int | None) -> Floats:
        rows = rows[:, : self._kept_width]
        if dimensions and dimensions < rows.shape[1]:
            rows = _normalised(rows[:, :dimensions])
        return np.asarray(rows, "<f4")

    def _pool(self, rows: Floats, skip: int) -> Floats:
        positions = range(skip + 1, skip + 1 + len(rows))
        return np.concatenate([POOLING[mode][1](rows, positions) for mode in self._modes])
