"""The number of elements in each parameter of well-known models."""


def _resnet50() -> list[int]:
    def normalized_convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]

    layers, channels = normalized_convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            layers += normalized_convolution(channels, width, 1)
            layers += normalized_convolution(width, width, 3)
            layers += normalized_convolution(width, 4 * width, 1)
            if block == 0:
                layers += normalized_convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*layers, channels * 1000, 1000]


def _bert_base() -> list[int]:
    width = 768
    square, norm = [width * width, width], [width, width]
    embeddings = [30522 * width, 512 * width, 2 * width, *norm]
    block = [*square * 4, *norm, 4 * width * width, 4 * width, 4 * width * width, width, *norm]
    return [*embeddings, *block * 12, *square]


MODELS = {"resnet50": _resnet50(), "bert": _bert_base()}


def cut(count: int, layers: str) -> list[int]:
    """`count` elements as a number of equal layers, or in the proportions of a model's."""
    weights = MODELS.get(layers) or [1] * int(layers)
    total = sum(weights)
    lengths = [count * weight // total for weight in weights]
    lengths[weights.index(max(weights))] += count - sum(lengths)
    return lengths
