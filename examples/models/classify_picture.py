"""Says what pictures show.

With crosstie and its `torch` extra installed:

pip install transformers pillow
python classify_picture.py cat.jpg --device vulkan
"""

import argparse

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

parser = argparse.ArgumentParser(description="Say what pictures show.")
parser.add_argument("pictures", nargs="+", help="JPEG, PNG or any other files that Pillow reads")
parser.add_argument("--model", default="microsoft/resnet-50", help="a classifier on the hub, or its folder")
parser.add_argument("--device", default="cpu", help="one that `crosstie devices` lists")
arguments = parser.parse_args()


def read(path):
    """Upright, as a camera meant it."""
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read {path}: {error}")


pictures = {path: read(path) for path in arguments.pictures}
prepare = AutoImageProcessor.from_pretrained(arguments.model)
model = AutoModelForImageClassification.from_pretrained(arguments.model, use_kernels=False).eval()
classify = torch.compile(model, backend="crosstie", options={"device": arguments.device})

for path, picture in pictures.items():
    with torch.no_grad():
        chances = classify(**prepare(picture, return_tensors="pt")).logits[0].softmax(-1)
    print(path)
    for chance, label in zip(*chances.topk(min(5, len(chances))), strict=True):
        print(f"  {chance:6.1%}  {model.config.id2label[int(label)]}")
