"""scikit-learn's 8x8 digits (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0)."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

TEST_SIZE = 360


def split() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Training and test pairs of images, 64 values from 0 to 1, and labels."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(digits.data, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def loader(train: bool, batch_size: int = 64) -> DataLoader:
    dataset = TensorDataset(*split()[0 if train else 1])
    return DataLoader(dataset, batch_size if train else TEST_SIZE, shuffle=train, drop_last=train)
