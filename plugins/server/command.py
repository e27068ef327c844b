"""`crosstie serve`."""

import gc
import importlib.util
import ipaddress
import os
import socket
from typing import Annotated

from typer import Option

import crosstie as ct
from crosstie.plugins.cli import values
from crosstie.plugins.cli.options import ModelOptions, note, takes_a_model

_OBJECTS_BETWEEN_COLLECTIONS = 700


@takes_a_model
def serve(
    options: ModelOptions,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="CROSSTIE_API_KEY", help="What clients must send as a bearer token.")
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="The model's name in replies.")] = None,
    queue: Annotated[int, Option(metavar="N", min=0, help="Requests that may wait for a sequence slot.")] = 64,
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request body.")] = "1MiB",
) -> None:
    """Serve a model with OpenAI's HTTP interface."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise ct.Error('the server needs FastAPI and uvicorn; install the serve extra, as in `pip install ".[serve]"`')
    if api_key is not None and not api_key.strip():
        raise values.UsageError("--api-key is empty; give a key, or leave the option out")
    body_limit = values.byte_count(max_body, "--max-body")

    from crosstie.plugins.server.app import Settings
    from crosstie.plugins.server.hosting import Server

    with _listen(host, port) as listener:
        engine = options.load()
        if engine.tokenizer is None:
            raise ct.Error(f"{options.model} has no tokenizer, so it cannot be served")
        engine.warm_up()
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note(f"warning: whoever can reach {address} can use this server; set --api-key")
        name = name or (os.path.basename(os.path.abspath(options.model)) if os.path.exists(options.model) else None)
        settings = Settings(name or options.model, api_key and api_key.strip(), queue, body_limit)
        server = Server(engine, settings)
        note(f"{settings.name} on {values.names(engine.devices)}: {engine.parallel} x {engine.context:,} tokens")
        print(f"http://{f'[{address}]' if ':' in address else address}:{port}/v1", flush=True)
        _collect_garbage_promptly()
        server.run([listener])


def _collect_garbage_promptly() -> None:
    """Each request leaves a few cycles. With what has loaded set aside, frequent collections cost little."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _listen(host: str, port: int) -> socket.socket:
    """It is opened before the model, so that a port in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "it is not a known address"
        raise ct.Error(f"cannot listen on {host} port {port}: {reason}; choose another with --host or --port") from None
    # Connections inherit this. Without it, a token would wait for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
