"""The kinds of network that people deploy, as PyTorch modules with random weights.

Batch normalisation is folded away, as converters do, except in `normalized_cnn` and `ResNet18`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES = 10


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    """Draws weights as He et al. (2015) do, so that the loss of a deep network depends on all of it."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def silu_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, size, stride, groups), nn.SiLU())


def classifier(*layers: nn.Module, width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Recurrent(nn.Module):
    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        self.layers, self.head = layers, nn.Linear(layers.hidden_size * (1 + layers.bidirectional), CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0][:, -1])


def normalized_cnn(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, *widths)):
        for channels in (inputs, outputs):
            layers += (
                nn.Conv2d(channels, outputs, 3, 1, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(True),
            )
        layers.append(nn.MaxPool2d(2))
    return classifier(*layers, width=widths[-1])


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def feed_forward(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]


class VisionTransformer(nn.Module):
    """Dosovitskiy et al. (2021)."""

    def __init__(self, side: int, patch: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, width, patch, patch), nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side // patch) ** 2 + 1, width))
        self.blocks = nn.Sequential()
        for _ in range(depth):
            self.blocks.append(Residual(nn.LayerNorm(width), SelfAttention(width, heads)))
            self.blocks.append(Residual(*feed_forward(width)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class UNet(nn.Module):
    """Ronneberger et al. (2015), upsampling by a transposed convolution or by interpolation."""

    def __init__(self, widths: Sequence[int], interpolates: bool) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(conv(inputs, outputs), nn.ReLU(True), conv(outputs, outputs), nn.ReLU(True))

        self.down = nn.ModuleList(twice(*pair) for pair in pairwise((3, *widths)))
        self.grow, self.up, self.head = nn.ModuleList(), nn.ModuleList(), nn.Conv2d(widths[0], 1, 1)
        for wide, narrow in pairwise(widths[::-1]):
            bilinear = nn.Upsample(scale_factor=2, mode="bilinear")
            self.grow.append(bilinear if interpolates else nn.ConvTranspose2d(wide, narrow, 2, 2))
            self.up.append(twice(narrow + (wide if interpolates else narrow), narrow))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class PerPixel(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(0.5 + 0.1 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def convnext(widths: Sequence[int], depth: int) -> nn.Module:
    """Liu et al. (2022)."""
    layers = [nn.Conv2d(3, widths[0], 4, 4), PerPixel(nn.LayerNorm(widths[0]))]
    for before, width in pairwise((0, *widths)):
        if before:
            layers += PerPixel(nn.LayerNorm(before)), nn.Conv2d(before, width, 2, 2)
        for _ in range(depth):
            mixing = PerPixel(*feed_forward(width), LayerScale(width))
            layers.append(Residual(conv(width, width, 7, groups=width), mixing))
    return classifier(*layers, width=widths[-1])


class CrossStage(nn.Module):
    """Splits the channels, passes one half through each of `steps` in turn, and mixes all that it had."""

    def __init__(self, width: int, steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.first, self.steps = silu_conv(width, width, 1), nn.ModuleList(steps)
        self.last = silu_conv(width // 2 * (2 + len(steps)), width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(step(parts[-1]))
        return self.last(torch.cat(parts, 1))


def yolo_backbone(stem: int, depths: Sequence[int]) -> nn.Module:
    """Has the layout of recent YOLO detectors: cross-stage blocks, then a pyramid of pools."""
    layers, width = [silu_conv(3, stem, 3, 2)], stem
    for depth in depths:
        pairs = [Residual(silu_conv(width, width), silu_conv(width, width)) for _ in range(depth)]
        layers += silu_conv(width, 2 * width, 3, 2), CrossStage(2 * width, pairs)
        width *= 2
    return classifier(*layers, CrossStage(width, 3 * [nn.MaxPool2d(5, 1, 2)]), width=width)


class SqueezeExcite(nn.Sequential):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__(
            nn.AdaptiveAvgPool2d(1), silu_conv(width, squeezed, 1), conv(squeezed, width, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def efficientnet(widths: Sequence[int]) -> nn.Module:
    """Has the blocks of Tan and Le (2019), two to a stage."""

    def block(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        wide = 6 * inputs
        spatial = silu_conv(inputs, wide, 1), silu_conv(wide, wide, size, stride, wide)
        return [*spatial, SqueezeExcite(wide, inputs // 4), conv(wide, outputs, 1)]

    layers = [silu_conv(3, widths[0], 3, 2)]
    for stage, (inputs, outputs) in enumerate(pairwise(widths)):
        size = (3, 5)[stage % 2]
        layers += *block(inputs, outputs, size, 2), Residual(*block(outputs, outputs, size, 1))
    return classifier(*layers, width=widths[-1])


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """He et al. (2016), under the parameter names that timm's weights have."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        widths = [(64, 64), (64, 128), (128, 256), (256, 512)]
        stages = [
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs)) for inputs, outputs in widths
        ]
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


# How to build each, and the shape of a sample.
MODULES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "lstm_small": (lambda: Recurrent(nn.LSTM(40, 64, batch_first=True)), (50, 40)),
    "lstm_large": (lambda: Recurrent(nn.LSTM(128, 256, 2, batch_first=True)), (100, 128)),
    "gru": (lambda: Recurrent(nn.GRU(64, 128, batch_first=True, bidirectional=True)), (64, 64)),
    "batch_norm_small": (lambda: normalized_cnn(16, 32, 64), (3, 32, 32)),
    "batch_norm_large": (lambda: normalized_cnn(32, 64, 128, 256), (3, 64, 64)),
    "vit_small": (lambda: VisionTransformer(32, 4, 128, 4, 4), (3, 32, 32)),
    "vit_large": (lambda: VisionTransformer(224, 16, 192, 3, 6), (3, 224, 224)),
    "unet_small": (lambda: UNet((16, 32, 64), interpolates=False), (3, 64, 64)),
    "unet_large": (lambda: UNet((16, 32, 64, 128), interpolates=True), (3, 128, 128)),
    "convnext_small": (lambda: convnext((32, 64, 128), 2), (3, 64, 64)),
    "convnext_large": (lambda: convnext((48, 96, 192, 384), 2), (3, 160, 160)),
    "yolo_small": (lambda: yolo_backbone(16, (1, 2, 1)), (3, 128, 128)),
    "yolo_large": (lambda: yolo_backbone(16, (1, 2, 2, 1)), (3, 320, 320)),
    "efficientnet": (lambda: efficientnet((16, 24, 40, 80)), (3, 128, 128)),
}
