"""The parameter shapes of well-known models."""

Shapes = list[tuple[int, ...]]


def gpt2(width: int = 768, layers: int = 12) -> Shapes:
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [shape for rows, columns in linears for shape in ((rows, columns), (columns,))] + [(width,)] * 4
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


def bert_base() -> Shapes:
    linears = [(768, 768)] * 4 + [(3072, 768), (768, 3072)]
    block = [shape for rows, columns in linears for shape in ((rows, columns), (rows,))] + [(768,)] * 4
    return [(30522, 768), (512, 768), (2, 768), (768,), (768,), *block * 12, (768, 768), (768,)]


def resnet50() -> Shapes:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [shape for weight in convolutions for shape in (weight, weight[:1], weight[:1])] + [(1000, 2048), (1000,)]
