"""Small models with the layers of the published ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from crosstie.plugins.torch import programs
from tests.plugins.torch.support import assert_near, compiled
from tests.support.devices import on_devices

pytestmark = pytest.mark.slow


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
        self.block[1].running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu_())


class Encoder(nn.Module):
    """As BERT. In this mode PyTorch's layer takes its fast path."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, ids):
        return self.layer(self.words(ids) + self.places(torch.arange(ids.shape[1])), src_key_padding_mask=ids > 40)


class Detector(nn.Module):
    """As ViT, DETR and Whisper: patches, and queries that attend to them."""

    def __init__(self):
        super().__init__()
        self.patches, self.mix, self.norm = nn.Conv2d(3, 16, 8, 8), nn.Conv1d(16, 16, 3, 2, 1), nn.GroupNorm(4, 16)
        self.queries = nn.Parameter(torch.randn(1, 3, 16))
        self.layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True, norm_first=True)

    def forward(self, x):
        grid = functional.interpolate(self.norm(self.patches(x)), scale_factor=2)
        memory = functional.gelu(self.mix(grid.flatten(2))).mT
        return self.layer(self.queries.expand(len(x), -1, -1), memory).sigmoid()


class Decoder(nn.Module):
    """As GPT-2 and T5, with a cache in a buffer."""

    def __init__(self):
        super().__init__()
        self.words, self.norm, self.project = nn.Embedding(50, 16), nn.RMSNorm(16), nn.Linear(16, 32)
        self.register_buffer("cache", torch.zeros(2, 1, 1, 12, 8))

    def forward(self, ids, start):
        x, stop = self.words(ids), start + ids.shape[1]
        q, k, v = self.project(self.norm(x)).unflatten(-1, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        self.cache[:, :, :, start:stop] = torch.stack([k, v])
        seen = torch.arange(stop) <= torch.arange(start, stop)[:, None]
        mixed = functional.scaled_dot_product_attention(q, *self.cache[:, :, :, :stop], seen, enable_gqa=True)
        return (x + mixed.transpose(1, 2).flatten(2)) @ self.words.weight.T


def check_resnet(device):
    model, x = ResNet().eval(), torch.randn(2, 3, 20, 20)
    assert_near(compiled(model, device)(x), model(x))


@on_devices()
def test_a_resnet_agrees(device):
    check_resnet(device)


def test_a_resnet_agrees_on_the_released_scaffold(scaffold):
    check_resnet(scaffold)


def test_an_encoder_agrees_at_any_length():
    model = Encoder().eval()
    run = compiled(model, "cpu")
    for length in (5, 9, 14):
        ids = torch.randint(50, (2, length))
        assert_near(run(ids), model(ids))


def test_a_detector_agrees_and_its_large_ops_stay_whole(monkeypatch):
    ops, run = set(), programs._Tracer.run
    monkeypatch.setattr(programs._Tracer, "run", lambda tracer, step: ops.add(step.op.name()) or run(tracer, step))
    model, x = Detector().eval(), torch.randn(2, 3, 16, 16)
    assert_near(compiled(model, "cpu")(x), model(x))
    whole = "linear", "convolution", "scaled_dot_product_attention", "layer_norm", "group_norm"
    assert {f"aten::{name}" for name in whole} <= ops


def test_a_decoder_generates_from_its_cache():
    ours, theirs = Decoder(), Decoder()
    theirs.load_state_dict(ours.state_dict())
    run, ids, start = compiled(ours, "cpu"), torch.tensor([[4, 9, 2]]), 0
    for _ in range(5):
        want = theirs(ids, start)
        assert_near(run(ids, start), want)
        ids, start = want[:, -1:].argmin(-1), start + ids.shape[1]
    assert_near(ours.cache, theirs.cache)
