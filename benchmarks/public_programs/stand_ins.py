"""Small random data sets, in the formats of those that the public scripts would download.

`scripts.toml` names these functions. Each takes the path to write, and gives the same bytes every time.
"""

import json
import pickle
import struct
from pathlib import Path

import numpy as np

WORDS = [first + second for first in ("ka", "lo", "mi", "nu", "pe", "ri", "so", "tu") for second in "bdfglmnrst"]


def _pictures(labels: np.ndarray, *shape: int) -> np.ndarray:
    """Return noise over one pattern for each label, so that there is something to learn."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 160, (10, *shape))
    return (patterns[labels] + random.integers(0, 96, (len(labels), *shape))).astype(np.uint8)


def _sentences(count: int, length: int) -> list[str]:
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(length // 2, length + 1))) for _ in range(count)]


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def folder(path: Path) -> None:
    path.mkdir(parents=True)


def mnist(path: Path, count: int, name: str = "MNIST") -> None:
    for part, size in (("train", count), ("t10k", min(count, 40))):
        labels = np.arange(size, dtype=np.uint8) % 10
        pixels = _pictures(labels, 28, 28).tobytes()
        _write(path / name / f"raw/{part}-images-idx3-ubyte", struct.pack(">4I", 2051, size, 28, 28) + pixels)
        _write(path / name / f"raw/{part}-labels-idx1-ubyte", struct.pack(">2I", 2049, size) + labels.tobytes())


def cifar(path: Path, count: int) -> None:
    labels = np.arange(count) % 10
    parts = zip(np.array_split(labels, 5), np.array_split(_pictures(labels, 3072), 5), strict=True)
    files = {f"data_batch_{n}": {"labels": y.tolist(), "data": x} for n, (y, x) in enumerate(parts, 1)}
    files |= {"test_batch": files["data_batch_1"], "batches.meta": {"label_names": WORDS[:10]}}
    for name, content in files.items():
        _write(path / "cifar-10-batches-py" / name, pickle.dumps(content))


def images(path: Path, count: int, folders: list[str], size: int = 48) -> None:
    from PIL import Image

    pictures = iter(_pictures(np.arange(count * len(folders)) % 10, size, size, 3))
    for name in folders:
        (path / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(next(pictures)).save(path / name / f"{number}.jpg")


def text(path: Path, count: int, length: int = 12) -> None:
    _write(path, "\n".join(_sentences(count, length)) + "\n")


def names(path: Path, count: int) -> None:
    _write(path, "\n".join(sentence.replace(" ", "") for sentence in _sentences(count, 3)))


def tokens(path: Path, files: list[str]) -> None:
    random = np.random.default_rng(0)
    for name in files:
        _write(path / name, random.integers(0, 64, 4000, dtype=np.uint16).tobytes())
    _write(path / "meta.pkl", pickle.dumps({"vocab_size": 64}))


def cora(path: Path, count: int) -> None:
    """GAT's script takes the first 1,600 papers for testing and validation."""
    random = np.random.default_rng(0)
    rows = [[paper, *random.integers(0, 2, 16) | np.eye(16, dtype=int)[0], WORDS[paper % 7]] for paper in range(count)]
    _write(path / "cora.content", "\n".join("\t".join(map(str, row)) for row in rows))
    _write(path / "cora.cites", "\n".join(f"{paper}\t{random.integers(count)}" for paper in range(count)))


def sine_waves(path: Path) -> None:
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).normal(0, 0.2, (30, 6))  # Without it, L-BFGS converges in a few steps.
    torch.save(np.sin((np.arange(6) + np.arange(30)[:, None] * 7) / 3) + noise, path)


def mrpc(path: Path, count: int) -> None:
    sentences = iter(_sentences(6 * count, 8))
    sizes = {"train": count, "validation": 32, "test": 32}
    for part, size in sizes.items():
        rows = [
            {"sentence1": next(sentences), "sentence2": next(sentences), "label": n % 2, "idx": n} for n in range(size)
        ]
        _write(path / f"{part}.jsonl", "\n".join(map(json.dumps, rows)))
    files = [{"split": part, "path": f"{part}.jsonl"} for part in sizes]
    _write(path / "README.md", f"---\nconfigs: {json.dumps([{'config_name': 'mrpc', 'data_files': files}])}\n---\n")


def bert(path: Path) -> None:
    import torch
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    _write(path / "vocab.txt", "\n".join(vocabulary))
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(path)
