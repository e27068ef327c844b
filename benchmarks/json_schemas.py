"""Seeded JSON Schemas of bounded size through a model: how many replies are valid, and at what share of its free speed.

usage: json_schemas.py [COUNT=200] [MODEL] [DEVICE]
"""

import json
import random
import sys
import time

import jsonschema

from crosstie.plugins.generation import Grammar, Sampling, load

WORDS = ("name", "age", "city", "tags", "price", "open", "kind", "owner")


def schema(rng, depth):
    kind = rng.choice(["string", "integer", "boolean", "enum", "either", "array", "object"][: 7 if depth else 4])
    if kind == "object" or depth == 2:
        keys = rng.sample(WORDS, rng.randint(1, 3))
        parts = {key: schema(rng, depth - 1) for key in keys}
        return {
            "type": "object",
            "properties": parts,
            "required": keys[: rng.randint(1, 3)],
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": "array", "items": schema(rng, depth - 1), "minItems": rng.randint(0, 1), "maxItems": 3}
    if kind == "either":
        return {"anyOf": [schema(rng, 0), {"type": "null"}]}
    limits = {"string": {"maxLength": rng.randint(1, 16)}, "integer": {"minimum": -9, "maximum": rng.randint(0, 9999)}}
    return {"enum": rng.sample(WORDS, 3)} if kind == "enum" else {"type": kind, **limits.get(kind, {})}


count, source, device = [*sys.argv[1:], *["200", "HuggingFaceTB/SmolLM2-135M-Instruct", "cpu"][len(sys.argv) - 1 :]]
engine, valid, tokens, seconds = load(source, device), 0, 0, {"held": 0.0, "free": 0.0}
prompt = engine.encode("Describe a shop in JSON.")
engine.generate(prompt, 2, Sampling(1.0), grammar=Grammar.json(engine.tokenizer))
engine.generate(prompt, 2, Sampling(1.0))
for seed in range(int(count)):
    wanted, sampling, start = schema(random.Random(seed), 2), Sampling(1.0, seed=seed), time.perf_counter()
    held = engine.generate(prompt, 1000, sampling, grammar=Grammar.json(engine.tokenizer, wanted))
    middle = time.perf_counter()
    engine.generate(prompt, len(held.ids), sampling, ignore_eos=True)
    seconds = {"held": seconds["held"] + middle - start, "free": seconds["free"] + time.perf_counter() - middle}
    tokens += len(held.ids)
    valid += held.finish == "stop" and jsonschema.Draft202012Validator(wanted).is_valid(json.loads(held.text))
print(f"{valid} of {count} are valid. {tokens} tokens, at {seconds['free'] / seconds['held']:.0%} of the free speed")
sys.exit(valid != int(count))
