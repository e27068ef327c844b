"""The small models that tests of generation share."""

from pathlib import Path

import gguf
import numpy as np

from crosstie.plugins.architectures.tiny import write_gguf, write_tiny
from crosstie.plugins.generation import Sampling

DATA = Path(__file__).parents[2] / "data"
TRAINED = {"qwen35": DATA / "tiny-qwen35.gguf", "step35": DATA / "tiny-step35.gguf"}
PROMPTS = [list(line.encode()) for line in (DATA / "tiny-prompts.txt").read_text().splitlines()]
SMALL = dict(width=32, inner=32, head_size=16, vocabulary=288, context=128)


def small(folder, architecture="llama", **options):
    """A random model that `reference` runs quickly."""
    name = "-".join(map(str, (architecture, *options.values())))
    return write_tiny(folder / f"{name}.gguf", architecture, "F32", **(SMALL | options))


def contents(path):
    """A file's architecture, settings and float tensors, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    fields = [field for field in reader.fields.values() if field.name.startswith(f"{architecture}.")]
    settings = {field.name.partition(".")[2]: field.contents() for field in fields}
    return architecture, settings, {tensor.name: np.array(tensor.data, np.float32) for tensor in reader.tensors}


def trained(folder, architecture, weight_type):
    return write_gguf(folder / "trained.gguf", *contents(TRAINED[architecture]), weight_type, tokenizer=True)


def finish(engine, prompts, *args, **options):
    """The replies to prompts that are all submitted at once."""
    requests = [engine.submit(prompt, *args, ignore_eos=True, **options) for prompt in prompts]
    while engine.busy:
        engine.step()
    return [request.ids for request in requests]


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def crowd(engine, count, seed=0, longest=30):
    """Requests that share some starts, come in bursts and are sometimes cancelled."""
    rng, requests = np.random.default_rng(seed), []
    while len(requests) < count:
        for _ in range(rng.integers(0, 4)):
            prompt = random_ids(rng.integers(0, longest), rng.integers(3)) + random_ids(
                rng.integers(1, 9), len(requests)
            )
            sampling = Sampling(float(rng.integers(0, 2)), seed=len(requests))
            requests.append(engine.submit(prompt, int(rng.integers(1, longest)), sampling, ignore_eos=True))
        for _ in range(rng.integers(1, 20)):
            engine.step()
        unfinished = [request for request in requests if not request.finish]
        if unfinished and rng.random() < 0.3:
            engine.cancel(unfinished[rng.integers(len(unfinished))])
    finish(engine, [])
    return requests
