"""Converts a small Llama or BERT, such as SmolLM2 or MiniLM, for llama-server. It needs no PyTorch.

Usage: python tests/real/to_gguf.py MODEL_FOLDER OUT.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def tensors(file):
    """Yields the name and values of each tensor in a safetensors file. It may be of bfloat16, which numpy lacks."""
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        if entry.get("dtype") in ("BF16", "F32"):
            first, end = entry["data_offsets"]
            data = content[start + first : start + end]
            bits = (
                np.frombuffer(data, "<u2").astype("<u4") << 16
                if entry["dtype"] == "BF16"
                else np.frombuffer(data, "<u4")
            )
            yield name, bits.view("<f4").reshape(entry["shape"])


def convert(folder, out):
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(out, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    {"llama": add_llama, "bert": add_bert}[config["model_type"]](writer, config, tokens, folder)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_llama(writer, config, tokens, folder):
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer.add_head_count_kv(heads["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in tensors(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2].removesuffix("_proj")):  # llama.cpp interleaves the rotated halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        precision = "<f2" if values.ndim > 1 else "<f4"
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.astype(precision))


def add_bert(writer, config, tokens, folder):
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the start of a word, where BERT marks what goes on with one.
    writer.add_token_list(
        [one[2:] if one[:2] == "##" else one if one[0] + one[-1] == "[]" else f"▁{one}" for one in tokens]
    )
    gguf.SpecialVocab(folder).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in tensors(folder / "model.safetensors"):
        if not name.startswith("pooler"):
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), values)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
