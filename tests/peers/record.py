"""Records what transformers and llama.cpp's converter make of the tiny checkpoints.

    PEER_PYTHON -m tests.peers.record LLAMA_CPP OUT

PEER_PYTHON has torch, transformers, sentencepiece and the converter's other needs. LLAMA_CPP is llama.cpp's source. OUT
gets each case's folder, GGUF file and logits, and CASE.json, which is the summary that tests/peers/recorded holds,
as it does variants.json, with the last logits of each variant.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.checkpoints import CONFIGS, TOKENS, VARIANTS, VOCABULARY, fingerprint, write_folder

RECORDED_COLUMNS = 8
_SMALL_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}


def transformers_logits(case, folder):
    if case == "step35":
        config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[case]), vision_config=_SMALL_VISION)
        loader, settings = transformers.Step3p7ForConditionalGeneration, {"config": config}
    else:
        loader, settings = transformers.AutoModelForCausalLM, {}
    model, report = loader.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        use_kernels=False,
        **settings,
    )
    missing = [key for key in report["missing_keys"] if "vision_model" not in key and "projector" not in key]
    if missing:
        sys.exit(f"transformers finds the {case} checkpoint incomplete: {missing}")
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def convert(case, folder, path):
    import conversion
    import convert_hf_to_gguf
    import gguf

    # The converter insists on a published tokenizer, and the checkpoints have none.
    converter = conversion.get_model_class(CONFIGS[case]["architectures"][0])
    converter.set_vocab = converter._set_vocab_none
    # It prefers transformers' reading of a config, which drops keys that it needs for step35, to the file itself.
    usual = conversion.ModelBase.load_hparams
    if case == "step35":
        conversion.ModelBase.load_hparams = staticmethod(lambda *args, **kwargs: copy.deepcopy(CONFIGS[case]))
    # It cuts Gemma's embeddings down to the tokens that this file lists.
    if case.startswith("gemma"):
        listing = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(listing))
    sys.argv = ["convert", str(folder), "--outtype", "f32", "--outfile", str(path)]
    convert_hf_to_gguf.main()
    conversion.ModelBase.load_hparams = staticmethod(usual)
    (folder / "tokenizer.json").unlink(missing_ok=True)
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {name: field.contents() for name, field in reader.fields.items() if name.startswith(f"{architecture}.")}
    tensors = {each.name: [*each.data.shape, round(fingerprint(each.data), 8)] for each in reader.tensors}
    return {"general.architecture": architecture} | keys, tensors


def main(llama_cpp, out):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    for case in CONFIGS:
        folder = write_folder(out / case, case)
        logits = transformers_logits(case, folder)
        np.save(out / f"{case}.npy", logits)
        keys, tensors = convert(case, folder, out / f"{case}.gguf")
        record = {
            "version": 1,
            "transformers": transformers.__version__,
            "logits": logits[:, :RECORDED_COLUMNS].astype(float).round(5).tolist(),
            "metadata": keys,
            "tensors": tensors,
        }
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        (out / f"{case}.json").write_text(f"{{\n{lines}\n}}\n")
    lines = []
    for name, (case, changes) in VARIANTS.items():
        logits = transformers_logits(case, write_folder(out / name, case, changes=changes))
        lines.append(f'"{name}": {json.dumps(logits[-4:, :RECORDED_COLUMNS].astype(float).round(5).tolist())}')
    (out / "variants.json").write_text('{\n"version": 1,\n' + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
