"""`crosstie serve`."""

import gc
import importlib.util
import ipaddress
import logging
import os
import re
import socket
from typing import TYPE_CHECKING, Annotated

from typer import Option

import crosstie as ct
from crosstie.core.system import install_command
from crosstie.plugins.cli import values
from crosstie.plugins.cli.options import ModelOptions, note, takes_a_model
from crosstie.plugins.generation import Engine

if TYPE_CHECKING:
    from crosstie.plugins.onnx.encoder import Encoder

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
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let the pages of this site call it, or with * of any.")
    ] = None,
    request_timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.1, max=86400, help="How long a client may take to send a request.")
    ] = 10,
    embeddings: Annotated[str | None, Option(metavar="MODEL", help="An ONNX text encoder for /v1/embeddings.")] = None,
) -> None:
    """Serve a model with OpenAI's HTTP interface. An ONNX file is served as a text encoder."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client", "llguidance"))):
        raise ct.Error(f"the server needs the serve extra; run `{install_command('serve')}`")
    if api_key is not None and not api_key.strip():
        raise values.UsageError("--api-key is empty; give a key, or leave the option out")
    body_limit = values.byte_count(max_body, "--max-body")
    origins = tuple(map(_origin, values.items(*allow_origin or ())))

    from crosstie.plugins.server.hosting import Server
    from crosstie.plugins.server.settings import Settings

    with _listen(host, port) as listener:
        name = name or _name_of(options.model)
        encoder: Encoder | None
        if values.is_onnx(options.model):
            options.refuse_unless_for_onnx()
            if embeddings:
                raise values.UsageError("--embeddings adds an encoder to a language model, but MODEL is an encoder")
            engine, encoder = None, _encoder(options.model, name, options)
        else:
            encoder = _encoder(embeddings, _name_of(embeddings), options) if embeddings else None
            engine = _engine(options)
            note(f"{name} on {values.names(engine.devices)}: {engine.parallel} x {engine.context:,} tokens")
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note(f"warning: whoever can reach {address} can use this server; set --api-key")
        settings = Settings(name, api_key and api_key.strip(), queue, body_limit, origins, request_timeout)
        server = Server(engine, settings, encoder)
        print(f"http://{f'[{address}]' if ':' in address else address}:{port}/v1", flush=True)
        _log_to_standard_error()
        _collect_garbage_promptly()
        server.run([listener])


def _name_of(model: str) -> str:
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _engine(options: ModelOptions) -> Engine:
    engine = options.load()
    if engine.tokenizer is None:
        raise ct.Error(f"{options.model} has no tokenizer, so it cannot be served")
    engine.warm_up()
    return engine


def _encoder(source: str, name: str, options: ModelOptions) -> "Encoder":
    values.require_extra("onnx", "an encoder")
    from crosstie.plugins.onnx.encoder import Encoder

    encoder = Encoder(source, device=options.devices(), **options.jit_options())
    encoder.name = name
    encoder.embed([0])
    return encoder


def _origin(text: str) -> str:
    """As a browser sends it."""
    origin = text.lower().removesuffix("/")
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/?#*\s]+", origin):
        raise values.UsageError(f"an origin is a scheme and a host, as in https://chat.example.org, or *; not {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _log_to_standard_error() -> None:
    log = logging.getLogger(__package__)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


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
