"""Recurrent networks, and a speech recogniser."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, classification, regression, sized

SIZES = dict(toy=(4, 4, 16), small=(8, 16, 64), large=(32, 64, 256), gpu=(256, 256, 1024))
LETTERS = 64


class CharacterModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(LETTERS, width), nn.Linear(width, LETTERS)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(text))[0]).flatten(0, 1)


@sized(**SIZES)
def lstm(rows: int, steps: int, width: int) -> Program:
    text = torch.randint(LETTERS, (rows, steps + 1))
    return Program([CharacterModel(width)], [text[:, :-1], text[:, 1:].flatten()], [classification])


class Forecaster(nn.Module):
    def __init__(self, series: int, width: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(series, width, 2, batch_first=True), nn.Linear(width, series)

    def forward(self, past: Tensor) -> Tensor:
        return self.head(self.gru(past)[0][:, -1])


@sized(**SIZES)
def gru(rows: int, steps: int, width: int) -> Program:
    return Program([Forecaster(32, width)], [torch.randn(rows, steps, 32), torch.randn(rows, 32)], [regression])


class Recogniser(nn.Module):
    """A log spectrogram under a filter bank, two strided convolutions, and a transformer."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("bank", torch.rand(40, 201) / 201)
        self.subsample = nn.Sequential(
            nn.Conv1d(40, width, 3, 2, 1), nn.GELU(), nn.Conv1d(width, width, 3, 2, 1), nn.GELU()
        )
        layer = nn.TransformerEncoderLayer(width, max(1, width // 64), 4 * width, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, LETTERS)

    def forward(self, audio: Tensor) -> Tensor:
        power = torch.stft(audio.float(), 400, 160, window=self.window.float(), return_complex=True).abs().square()
        features = (self.bank @ power + 1e-6).log()
        return self.head(self.encoder(self.subsample(features).transpose(1, 2)))


def transcription(model: nn.Module, audio: Tensor, text: Tensor) -> Tensor:
    scores = model(audio).log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(scores, text, [len(scores)] * len(text), [text.shape[1]] * len(text))


@sized(toy=(2, 3200, 16, 1), small=(4, 16_000, 64, 2), large=(8, 48_000, 256, 4), gpu=(64, 160_000, 512, 12))
def speech_ctc(rows: int, samples: int, width: int, layers: int) -> Program:
    batch = [torch.randn(rows, samples), torch.randint(1, LETTERS, (rows, samples // 1600))]
    return Program([Recogniser(width, layers)], batch, [transcription])
