"""Graph networks that classify nodes."""

import torch
from torch import Tensor, nn

from workloads.program import Program, classification, sized

CLASSES = 16
SIZES = dict(toy=(40, 160, 16), small=(500, 4000, 32), large=(5000, 60_000, 128), gpu=(200_000, 2_400_000, 128))


def graph(nodes: int, edges: int, width: int) -> list[Tensor]:
    return [torch.randn(nodes, width), torch.randint(nodes, (2, edges)), torch.randint(CLASSES, (nodes,))]


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(x).index_select(0, source)
            received = sent.new_zeros(x.shape).scatter_add_(0, target[:, None].expand_as(sent), sent)
            x = torch.relu(update(x) + received)
        return self.head(x)


@sized(**SIZES)
def message_passing(nodes: int, edges: int, width: int) -> Program:
    return Program([MessagePassing(width)], graph(nodes, edges, width), [classification])


@sized(**SIZES)
def graphsage(nodes: int, edges: int, width: int) -> Program:
    from torch_geometric.nn import GraphSAGE  # the other programs run without this package

    return Program([GraphSAGE(width, width, 3, CLASSES)], graph(nodes, edges, width), [classification])
