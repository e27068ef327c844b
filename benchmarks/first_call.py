"""Seconds for a model's first call under torch.compile, in a new process: with empty caches, and then with full ones.

usage: python benchmarks/first_call.py DEVICE BACKEND...     e.g. first_call.py cuda inductor crosstie
The backend's part is all but PyTorch's tracing: its compile, and the first run of what that gives.
ONLY=bert,vit chooses rows.
"""

import multiprocessing
import os
import sys
import tempfile
import time

CACHES = ("CROSSTIE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(name, device, backend, state):
    import torch
    from torch_models import made

    spent = []

    def timed(function):
        def call(*args):
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    def compile_graph(graph, examples):
        began = time.perf_counter()
        compiled = torch._dynamo.lookup_backend(backend)(graph, examples)
        spent.append(time.perf_counter() - began)
        return timed(compiled)

    torch.set_grad_enabled(False)
    model, x = made(name, 1, device)
    want, began = model(x)[0].float().cpu(), time.perf_counter()
    found = torch.compile(model, backend=compile_graph)(x)[0].float().cpu()
    seconds, error = time.perf_counter() - began, float((found - want).norm() / want.norm())
    print(f"{name} {backend}, {state}: {seconds:.1f} s, its own part {sum(spent):.1f} s, relative error {error:.1e}")


def main(device, *backends):
    for name in os.environ.get("ONLY", "resnet50,bert,vit,whisper-encoder").split(","):
        for backend in backends:
            with tempfile.TemporaryDirectory() as folder:
                os.environ.update({cache: os.path.join(folder, cache) for cache in CACHES})
                for state in "cold", "warm":
                    child = multiprocessing.get_context("spawn").Process(
                        target=first_call, args=(name, device, backend, state)
                    )
                    child.start()
                    child.join()
                    if child.exitcode:
                        sys.exit(child.exitcode)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
