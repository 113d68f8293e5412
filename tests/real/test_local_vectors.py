"""The default local model, through the proxy, against sentence-transformers running its original."""

import asyncio

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.real.programs import LOCAL, MODELS, ORIGINAL, running_proxy

CUT = {"truncate": True}  # as sentence-transformers does
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "",
    " \n\t",
    "  SHOUTING, with space around it.\r\n",
    "Zwölf Boxkämpfer jagen Viktor quer über den großen Sylter Deich.",
    "Съешь же ещё этих мягких французских булок.",
    "今日は天気がいいので、公園を散歩しました。",
    "مرحبا بالعالم 🙂 e\u0301 \u200b",
    "def f(x):\n    return x ** 2  # [SEP] [PAD]",
    "x" * 500,
    # The model reads 256 tokens, two of them its own. Its ONNX export's files say 128 and 512.
    *(" ".join(["river"] * (count - 1) + ["bank"]) for count in (127, 253, 254, 255)),
    " ".join(f"Sentence {number} is about topic {number * 7 % 13}." for number in range(5000)),
]


async def test_vectors_and_usage_match_alone_and_in_a_batch(tmp_path):
    original = SentenceTransformer(ORIGINAL, device="cpu")
    wanted = original.encode(TEXTS)
    counts = [
        len(ids) for ids in original.tokenizer(TEXTS, truncation=True, max_length=original.max_seq_length).input_ids
    ]
    assert counts[-4:] == [255, 256, 256, 256]

    async with running_proxy(tmp_path, ROTATOR_CACHE_MB="0", **MODELS) as proxy:
        batch = await proxy.openai.embeddings.create(model=LOCAL, input=TEXTS, extra_body=CUT)
        singles = await asyncio.gather(
            *(proxy.openai.embeddings.create(model=LOCAL, input=text, extra_body=CUT) for text in TEXTS)
        )

    assert [single.usage.prompt_tokens for single in singles] == counts
    assert batch.usage.prompt_tokens == sum(counts)
    for items in (batch.data, [single.data[0] for single in singles]):
        vectors = np.array([item.embedding for item in items])
        lengths = np.linalg.norm(vectors, axis=1)
        cosines = (vectors * wanted).sum(axis=1) / lengths / np.linalg.norm(wanted.astype(float), axis=1)
        print(f"Lowest cosine: {cosines.min():.12f}")
        assert cosines.min() >= 0.9999
        np.testing.assert_allclose(lengths, 1, atol=1e-5)
