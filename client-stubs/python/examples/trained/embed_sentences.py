"""Finds each sentence's nearest neighbour with all-MiniLM-L6-v2, through one lease.

    python embed_sentences.py [SENTENCE SENTENCE...]

The lease is laid out once, for the largest batch, and reshaped for each real one. Every result is
compared with what onnxruntime gives when it is run directly.
"""

import sys
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import tensorlease

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUT = "last_hidden_state"
MAX_BATCH, MAX_TOKENS, WIDTH = 4, 256, 384

SENTENCES = [
    "The cat is asleep on the sofa.",
    "Interest rates rose again this quarter.",
    "Knead the dough and leave it to rise overnight.",
    "A kitten naps on the couch.",
    "The central bank has made borrowing more expensive, for the third time in a year.",
    "How to bake bread",
]

Tokens = dict[str, NDArray[np.int64]]


def tokenize(sentences: list[str]) -> list[Tokens]:
    """Splits the sentences into batches, each padded to its own longest."""
    specification = Tokenizer.from_pretrained(REPOSITORY)
    specification.padding = Padding()
    specification.truncation = Truncation(MAX_TOKENS)
    tokenizer = specification.compile()

    batches = []
    for start in range(0, len(sentences), MAX_BATCH):
        rows = tokenizer.encode_batch(sentences[start : start + MAX_BATCH])
        batches.append(
            {
                "input_ids": np.array([row.ids for row in rows]),
                "attention_mask": np.array([row.attention_mask for row in rows]),
                "token_type_ids": np.array([row.type_ids for row in rows]),
            }
        )
    return batches


def pool(vectors: NDArray[Any], tokens: Tokens) -> NDArray[Any]:
    """A sentence's embedding is the direction of the sum of its tokens' vectors."""
    sums = (vectors * tokens["attention_mask"][..., np.newaxis]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def embed(sentences: list[str]) -> NDArray[Any]:
    direct = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    # With a bound on the output too, it is written straight into the lease.
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(INPUTS, (MAX_BATCH, MAX_TOKENS))
    shapes[OUTPUT] = (MAX_BATCH, MAX_TOKENS, WIDTH)

    embeddings = []
    with tensorlease.connect(name="embed-sentences") as client:
        with client.model("minilm").lease(shapes=shapes) as io:
            for tokens in tokenize(sentences):
                io.reshape({name: array.shape for name, array in tokens.items()})
                for name, array in tokens.items():
                    io[name][...] = array
                vectors = io.infer()[OUTPUT]

                [expected] = direct.run([OUTPUT], tokens)
                np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-5)
                embeddings.append(pool(vectors, tokens))
    return np.concatenate(embeddings)


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    if len(sentences) < 2:
        sys.exit("give at least two sentences, each in quotes")

    embeddings = embed(sentences)
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    for sentence, row in zip(sentences, similarities, strict=True):
        print(f"{row.max():.2f}  {sentence} -> {sentences[row.argmax()]}")
    print(f"{len(sentences)} sentences: the same through the lease as run directly")


if __name__ == "__main__":
    main()
