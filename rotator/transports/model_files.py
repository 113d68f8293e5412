"""Finds a local model's files: in a folder, in the Hugging Face cache, or on the hub. Everything here blocks."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_OFFLINE

from rotator.errors import ConfigError

WEIGHTS = ("onnx/model.onnx", "model.onnx")
NO_WEIGHTS = f"it has no {' or '.join(WEIGHTS)}. Use an ONNX export of the model."
SETTINGS = [
    "modules.json",
    "config.json",
    "tokenizer_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
]


def fetch(model: str) -> tuple[Path, Path]:
    """Returns the folder with the model's weights and tokenizer, and the folder with its settings.

    `model` is a folder or a repository on the hub. Files that are not yet cached are downloaded.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return folder, folder
    try:
        folder = _snapshot(model, weights=True)
        original = _original_of(model, folder)
        return folder, _snapshot(original, weights=False) if original else folder
    except ConfigError:
        raise
    except Exception as error:
        advice = "Check the name, the network and HF_TOKEN, or use a folder that holds the model."
        raise OSError(f"it is not a folder, and its download failed ({error}). {advice}") from error


def _original_of(model: str, folder: Path) -> str | None:
    """Returns the repository that an ONNX export was made from, if the export lacks its own settings.

    That is the base model with the same name in the model card. A base model with another name was fine-tuned into this
    one, so its settings do not apply.
    """
    if (folder / "modules.json").exists() or not (folder / "README.md").exists():
        return None
    named = hub.ModelCard.load(folder / "README.md").data.get("base_model") or []
    bases: list[str] = [named] if isinstance(named, str) else named
    name = model.lower().rpartition("/")[2].removesuffix("-onnx")
    return next((base for base in bases if base.lower().rpartition("/")[2] == name), None)


def _snapshot(repo: str, *, weights: bool) -> Path:
    """Downloads the needed files of a repository, unless they are cached, and returns their folder."""
    # The cache cannot tell a file that a model lacks from one not fetched yet, so we save the repository's file list.
    # That also pins the revision, so that an update of the model does not change the vectors behind a user's index.
    home = Path(HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    if (record := home / "rotator-listing-v1.json").exists():
        revision, names = json.loads(record.read_bytes())
    elif HF_HUB_OFFLINE:
        return _offline_snapshot(repo, home, weights=weights)
    else:
        info = hub.model_info(repo, timeout=20)
        revision, names = info.sha, [file.rfilename for file in info.siblings or []]
    wanted = SETTINGS
    if weights:
        if not (graph := next((name for name in WEIGHTS if name in names), None)):
            raise ConfigError(NO_WEIGHTS)
        wanted = [*SETTINGS, "README.md", "tokenizer.json", graph, f"{graph}[._]data*"]
    for name in names:  # Not snapshot_download: its thread pool would hold up the process's exit.
        if any(fnmatch(name, pattern) for pattern in wanted):
            hub.hf_hub_download(repo, name, revision=revision)
    if not record.exists():
        draft = record.with_suffix(f".{os.urandom(4).hex()}")
        draft.write_text(json.dumps([revision, names]))
        draft.replace(record)
    return home / "snapshots" / str(revision)


def _offline_snapshot(repo: str, home: Path, *, weights: bool) -> Path:
    """Returns the folder of a revision that another tool cached, for use offline.

    Raises ConfigError unless the cache is known to have every file that affects the vectors, since default settings
    would give wrong ones.
    """
    reference = home / "refs" / "main"
    revision = reference.read_text().strip() if reference.exists() else "main"
    folder = home / "snapshots" / revision
    missing = _missing_weights(folder) if weights else []
    if (folder / "modules.json").exists():
        modules = json.loads((folder / "modules.json").read_bytes())
        poolings = [f"{module['path']}/config.json" for module in modules if module["type"].endswith("Pooling")]
        needed = [*poolings, "sentence_bert_config.json"]
    else:
        # An export's README.md names the original that has its settings.
        needed = ["README.md"] if weights else ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
    # The hub's client answers None unless it has the file, or has seen that the model has none.
    missing += [name for name in needed if hub.try_to_load_from_cache(repo, name, revision=revision) is None]
    if missing:
        raise ConfigError(
            f"HF_HUB_OFFLINE is set, and the Hugging Face cache lacks {', '.join(missing)} of {repo}. "
            "Use the model once without it, or use a folder that holds the model."
        )
    return folder


def _missing_weights(folder: Path) -> list[str]:
    missing = [] if any((folder / name).exists() for name in WEIGHTS) else [WEIGHTS[0]]
    return missing if (folder / "tokenizer.json").exists() else [*missing, "tokenizer.json"]
