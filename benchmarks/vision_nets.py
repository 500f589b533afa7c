"""Untrained nets in the style of three architectures that `transformers` does not have."""

import torch
from torch import nn


def conv(inputs, outputs, size=3, stride=1, groups=1, activation=nn.SiLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def doubled(image, mode="nearest"):
    return nn.functional.interpolate(image, scale_factor=2.0, mode=mode)


class SplitStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.first, self.last = conv(inputs, outputs, 1), conv((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(nn.Sequential(conv(half, half), conv(half, half)) for _ in range(depth))

    def forward(self, image):
        parts = list(self.first(image).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """A feature pyramid, and a head that reads each side of a box from a softmax over 16 bins."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 16, stride=2), conv(16, 32, stride=2), SplitStage(32, 32))
        self.stages = nn.ModuleList(
            nn.Sequential(conv(n // 2, n, stride=2), SplitStage(n, n, 2)) for n in (64, 128, 256)
        )
        self.narrow, self.pooled = conv(256, 128, 1), conv(512, 256, 1)
        self.ups = nn.ModuleList([SplitStage(384, 128), SplitStage(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(conv(n, 80), conv(80, 80), nn.Conv2d(80, 144, 1)) for n in (256, 128, 64)
        )
        self.bins = nn.Conv2d(16, 1, 1, bias=False)

    def forward(self, image):
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps.pop())]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        levels = [self.pooled(torch.cat(pools, 1))]
        for stage in self.ups:
            levels.append(stage(torch.cat([doubled(levels[-1]), maps.pop()], 1)))
        found = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        sides, classes = found.split([64, 80], 1)
        near, far = (
            self.bins(sides.reshape(image.shape[0], 4, 16, -1).transpose(1, 2).softmax(1))
            .reshape(image.shape[0], 4, -1)
            .chunk(2, 1)
        )
        return (torch.cat([(far - near) / 2, far + near, classes.sigmoid()], 1),)


class UNet(nn.Module):
    """Group norms on the way down, and instance norms on the way up."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs, norm):
            return nn.Sequential(
                conv(inputs, outputs, activation=nn.ReLU), nn.Conv2d(outputs, outputs, 3, 1, 1), norm, nn.SiLU()
            )

        self.downs = nn.ModuleList(block(a, b, nn.GroupNorm(8, b)) for a, b in zip((3, *widths), widths, strict=False))
        self.grows = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.ups = nn.ModuleList(block(2 * n, n, nn.InstanceNorm2d(n, affine=True)) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, image):
        maps = [self.downs[0](image)]
        for block in self.downs[1:]:
            maps.append(block(nn.functional.max_pool2d(maps[-1], 2)))
        image = maps.pop()
        for grow, block in zip(self.grows, self.ups, strict=True):
            image = block(torch.cat([grow(image), maps.pop()], 1))
        return (self.head(image).softmax(1),)


class GatedBlock(nn.Module):
    def __init__(self, inputs, wide, outputs, size, stride):
        super().__init__()
        self.widen = nn.Sequential(
            conv(inputs, wide, 1, activation=nn.Hardswish), conv(wide, wide, size, stride, wide, nn.Hardswish)
        )
        self.gate = nn.Sequential(
            nn.Conv2d(wide, wide // 4, 1), nn.ReLU(), nn.Conv2d(wide // 4, wide, 1), nn.Hardsigmoid()
        )
        self.project, self.is_residual = (
            conv(wide, outputs, 1, activation=nn.Identity),
            inputs == outputs and stride == 1,
        )

    def forward(self, image):
        wide = self.widen(image)
        narrow = self.project(wide * self.gate(nn.functional.adaptive_avg_pool2d(wide, 1)))
        return narrow + image if self.is_residual else narrow


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [(16, 64, 24, 3, 2), (24, 72, 24, 3, 1), (24, 72, 40, 5, 2), (40, 120, 40, 5, 1), (40, 240, 80, 3, 2)]
        blocks += [(80, 200, 80, 3, 1), (80, 480, 112, 3, 1), (112, 672, 160, 5, 2), (160, 960, 160, 5, 1)]
        first, last = conv(3, 16, stride=2, activation=nn.Hardswish), conv(160, 960, 1, activation=nn.Hardswish)
        self.body = nn.Sequential(first, *(GatedBlock(*sizes) for sizes in blocks), last)
        self.head = nn.Sequential(nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))

    def forward(self, image):
        return (self.head(self.body(image).mean((2, 3))),)


NETS = {"yolo": Yolo, "unet": UNet, "mobilenetv3": MobileNetV3}
