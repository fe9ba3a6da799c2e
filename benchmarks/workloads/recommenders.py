"""Recommenders, most of whose parameters are in tables of embeddings."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, mlp, sized

FIELDS, NUMBERS = 8, 13


class Dlrm(nn.Module):
    """A bag of embeddings for each field, and the products of all pairs of them."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(entries, width) for _ in range(FIELDS))
        self.bottom = mlp(NUMBERS, 4 * width, width)
        self.top = mlp(width + (FIELDS + 1) * FIELDS // 2, 8 * width, 4 * width, 1)
        self.register_buffer("pairs", torch.triu_indices(FIELDS + 1, FIELDS + 1, 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        features = torch.stack([dense, *(table(own) for table, own in zip(self.tables, ids, strict=True))], 1)
        products = torch.bmm(features, features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def click_loss(model: nn.Module, numbers: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(model(numbers, ids), clicks)


@sized(toy=(8, 10, 4), small=(128, 1000, 16), large=(2048, 10_000, 64), gpu=(65_536, 200_000, 128))
def dlrm(rows: int, entries: int, width: int) -> Program:
    batch = [torch.randn(rows, NUMBERS), torch.randint(entries, (FIELDS, rows, 4)), torch.rand(rows).round()]
    return Program([Dlrm(entries, width)], batch, [click_loss])


class TwoTowers(nn.Module):
    """A user is the mean of the items that they have seen. The batch's other items serve as negatives."""

    def __init__(self, items: int, width: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, width)
        self.user_tower, self.item_tower = mlp(width, 2 * width, width), mlp(width, 2 * width, width)

    def forward(self, seen: Tensor, chosen: Tensor) -> Tensor:
        users, items = self.user_tower(self.items(seen).mean(1)), self.item_tower(self.items(chosen))
        return functional.normalize(users) @ functional.normalize(items).T / 0.1


def retrieval_loss(model: nn.Module, seen: Tensor, chosen: Tensor) -> Tensor:
    return functional.cross_entropy(model(seen, chosen), torch.arange(len(chosen), device=chosen.device))


@sized(toy=(8, 40, 16), small=(128, 2000, 32), large=(1024, 50_000, 128), gpu=(16_384, 1_000_000, 128))
def two_towers(rows: int, items: int, width: int) -> Program:
    batch = [torch.randint(items, (rows, 20)), torch.randint(items, (rows,))]
    return Program([TwoTowers(items, width)], batch, [retrieval_loss])
