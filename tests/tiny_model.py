"""A model folder small enough to build in a test: each token's state is its row of TABLE."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "query", "passage", ":", "red", "green", "blue", "cat", "dog"]
WIDTH = 8
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), WIDTH)).astype(np.float32)


def states(text):
    """The token states of space-separated words, with [CLS] and [SEP]."""
    return TABLE[[WORDS.index(word) if word in WORDS else 1 for word in ["[CLS]", *text.split(), "[SEP]"]]]


def unit(vector):
    return vector / np.linalg.norm(vector)


def expected(text):
    """The vector that a model built with no options gives."""
    return unit(states(text).mean(0))


def whole(text, size):
    """The same for a text that is read in windows of `size` words."""
    words = text.split()
    windows = [words[start : start + size] for start in range(0, len(words), size)]
    return unit(sum(len(window) * expected(" ".join(window)) for window in windows))


def build(
    folder,
    *,
    pooling=None,
    steps=("Normalize",),
    prompts=None,
    files=None,
    output="last_hidden_state",
    leaky=False,
) -> Path:
    """`pooling` is a pooling config and `steps` the modules after it; `files` adds JSON files by name.

    A `leaky` graph mixes the texts of a batch, as dynamic quantisation does.
    """
    folder = Path(folder)
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["states"])]
    shape = ["batch", "length", WIDTH]
    if leaky:
        nodes.append(helper.make_node("ReduceMean", ["states"], ["shared"], axes=[0, 1]))
        nodes.append(helper.make_node("Add", ["states", "shared"], [output]))
    elif output == "sentence_embedding":
        nodes.append(helper.make_node("ReduceMin", ["states"], [output], axes=[1], keepdims=0))
        shape = ["batch", WIDTH]
    else:
        nodes.append(helper.make_node("Identity", ["states"], [output]))
    names = ["input_ids", "attention_mask"]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]) for name in names]
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "tiny", inputs, outputs, [numpy_helper.from_array(TABLE, "table")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    # The weights go in a file of their own, as those of a large model must.
    path = folder / "onnx/model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data", size_threshold=0)

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    # Published tokenizers carry leftovers like these, which sentence-transformers ignores.
    tokenizer.enable_padding(length=4)
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))

    configs = {}
    if pooling is not None:
        configs["1_Pooling/config.json"] = pooling
        configs["modules.json"] = [
            {"path": f"{i}_{step}" if i else "", "type": f"sentence_transformers.models.{step}"}
            for i, step in enumerate(["Transformer", "Pooling", *steps])
        ]
    if prompts:
        configs["config_sentence_transformers.json"] = {"prompts": prompts}
    for name, content in (configs | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
