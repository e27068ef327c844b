"""Published models against eager PyTorch. They come from the hub, through transformers."""

import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.plugins.torch.support import assert_near, compiled
from tests.support.devices import on_devices

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.peer


def words(count=12):
    return torch.randint(1000, 20000, (1, count))


def picture():
    return torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")


MODELS = {
    "google-bert/bert-base-uncased": ("AutoModel", lambda: {"input_ids": words(), "attention_mask": words() > 3000}),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda: {"pixel_values": picture()}),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda: {"pixel_values": picture()}),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", lambda: {"pixel_values": picture()}),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": words(4)},
    ),
    "openai-community/gpt2": ("AutoModelForCausalLM", lambda: {"input_ids": words()}),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", lambda: {"input_ids": words(), "decoder_input_ids": words(4)}),
}


TIMM_TO_TRANSFORMERS = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def load(name):
    kind = getattr(hf, MODELS[name][0])
    if "detr" not in name:
        return kind.from_pretrained(name, use_kernels=False).eval()
    # Its ResNet would need timm and torchvision, so the weights go into transformers' own.
    config = hf.AutoConfig.from_pretrained(name)
    config.backbone_config = hf.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    model, weights = kind.from_pretrained(name, config=config, use_kernels=False), {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        if key != (key := key.removeprefix("model.backbone.conv_encoder.model.")):
            for old, new in TIMM_TO_TRANSFORMERS.items():
                key = re.sub(old, new, key)
            weights[key] = tensor
    assert not model.model.backbone.model.load_state_dict(weights, strict=False).missing_keys
    return model.eval()


def check(name, device):
    model, inputs = load(name), MODELS[name][1]()
    got, want = compiled(model, device)(**inputs), model(**inputs)
    errors = [assert_near(got[key], each) for key, each in want.items() if torch.is_tensor(each)]
    print(f"{name} on {device}: {max(errors):.1e}")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_on_the_processor(name):
    check(name, "cpu")


@on_devices("reference", "cuda", "opencl", "vulkan", "openvino")
def test_resnet_agrees_on_other_backends(device):
    check("microsoft/resnet-50", device)


def test_resnet_agrees_on_the_released_scaffold(scaffold):
    check("microsoft/resnet-50", scaffold)


def test_gpt2_generates_the_same_words():
    model, prompt = load("openai-community/gpt2"), words(5)
    want = model.generate(prompt, max_new_tokens=8, do_sample=False)
    model.forward = compiled(model.forward, "cpu")
    assert model.generate(prompt, max_new_tokens=8, do_sample=False).tolist() == want.tolist()
