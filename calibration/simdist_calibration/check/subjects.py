"""The models that `check` trains, as scenario keys. No kernel sweep has their shapes."""

from typing import Any, Literal

Size = Literal["tiny", "cpu", "gpu"]
Keys = dict[str, Any]


def _cnn(name: str, image_size: int, batch: int) -> Keys:
    return {
        "model.name": name,
        "training.image_size": image_size,
        "training.micro_batch": batch,
        "training.optimizer": "momentum",
    }


def _transformer(layers: int, hidden: int, vocab: int, seq_len: int, batch: int) -> Keys:
    shape = {"layers": layers, "hidden": hidden, "heads": hidden // 64, "vocab": vocab, "tied": False}
    return {
        **{f"model.{key}": value for key, value in shape.items()},
        "training.seq_len": seq_len,
        "training.micro_batch": batch,
        "training.optimizer": "adam",
        "software.attention": "flash2",
    }


def _mlp(layers: int, width: int, batch: int) -> Keys:
    return {
        "model.mlp": [width] * layers + [100],
        "training.micro_batch": batch,
        "training.optimizer": "momentum",
    }


SUBJECTS: dict[str, dict[Size, Keys]] = {
    "cnn": {
        "tiny": _cnn("resnet18", 32, batch=2),
        "cpu": _cnn("resnet18", 96, batch=6),
        "gpu": _cnn("resnet34", 192, batch=48),
    },
    "transformer": {
        "tiny": _transformer(2, 64, 200, seq_len=16, batch=2),
        "cpu": _transformer(4, 192, 2000, seq_len=160, batch=4),
        "gpu": _transformer(8, 896, 16_000, seq_len=640, batch=6),
    },
    "mlp": {
        "tiny": _mlp(4, 48, batch=8),
        "cpu": _mlp(7, 560, batch=280),
        "gpu": _mlp(9, 2560, batch=4800),
    },
}
