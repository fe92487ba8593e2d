"""The baseline of speed.py: a plain UNet, as a PyTorch user would write and tune it. It shares no layer with ours."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers = [
        (nn.Conv2d(wide, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
        for wide in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class PlainUNet(nn.Module):
    def __init__(self, classes: int, width: int):
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.encoders = nn.ModuleList(map(_block, [3, *widths], widths))
        self.bottom = _block(8 * width, 16 * width)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * wide, wide, 2, 2) for wide in reversed(widths))
        self.decoders = nn.ModuleList(_block(2 * wide, wide) for wide in reversed(widths))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders:
            skips.append(encoder(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, decoder, skip in zip(self.ups, self.decoders, reversed(skips), strict=True):
            x = decoder(torch.cat([up(x), skip], 1))
        return self.head(x)


class _Predictor(nn.Module):
    def __init__(self, model: nn.Module, device: Any, recipe: Any):
        super().__init__()
        self.model = model
        self.device = device
        self.recipe = recipe

    def forward(self, x: Tensor) -> Tensor:
        with self.device.autocast(self.recipe):
            return self.model(x).argmax(1)


class Stock:
    """channels_last and fused Adam, on inputs that are already floats on the device. It keeps no scores."""

    def __init__(self, device: Any, classes: int, settings: Any, images: Tensor, labels: Tensor, recipe: Any):
        self.label, self._device = f"{recipe.precision}{', compiled' * bool(recipe.compiler)}", device
        layout = torch.channels_last if recipe.channels_last else torch.contiguous_format
        model = PlainUNet(classes, settings.width or 64).to(memory_format=layout)  # type: ignore[call-overload]
        self._model = model = model.to(device.torch_device)
        self._images = (images.permute(0, 3, 1, 2).float() / 255).contiguous(memory_format=layout)
        self._labels = labels.long()
        self._optimizer = device.optimizer(model.parameters(), settings, recipe.fused_optimizer)
        self._scaler = torch.amp.GradScaler(device.torch_device.type) if recipe.precision == "fp16" else None

        def loss(x: Tensor, y: Tensor) -> Tensor:
            with device.autocast(recipe):
                return F.cross_entropy(model(x), y, ignore_index=255)

        self._loss: Callable[..., Tensor] = loss
        self._predict = device.compile(_Predictor(model, device, recipe), recipe, training=False)  # or an HPU graph
        if recipe.compiler:
            self._loss = torch.compile(loss, backend=recipe.compiler, dynamic=False)

    @classmethod
    def contenders(cls, device: Any, classes: int, settings: Any, images: Tensor, labels: Tensor) -> list["Stock"]:
        """On a card, its vendor's advice, compiled. On a CPU, several, of which the fastest counts."""
        recipes = [device.candidates(True)[0]]
        if device.kind == "cpu":
            recipes += [recipes[0].but(compiler=None, precision=precision) for precision in device.precisions]
        return [cls(device, classes, settings, images, labels, recipe) for recipe in recipes]

    def step(self) -> None:
        if not self._model.training:
            self._model.train()
        self._optimizer.zero_grad(set_to_none=True)
        loss = self._loss(self._images, self._labels)
        (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._device.mark_step()
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step()
        self._device.mark_step()

    def predictor(self, count: int) -> Callable[[], None]:
        images = self._images[:count].clone()
        self._model.eval()

        @torch.no_grad()
        def predict() -> None:
            self._kept = self._predict(images)
            self._device.mark_step()

        return predict
