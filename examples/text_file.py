"""A text file as sequences of tokens."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase


def read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def sequences(text: str, tokenizer: PreTrainedTokenizerBase, length: int, at_least: int = 1) -> Tensor:
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < at_least * length:
        raise SystemExit(f"The text has {len(tokens)} tokens, fewer than {at_least * length}. Lower the length.")
    return tokens.unfold(0, length, length)
