"""The routes of a language model."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

import crosstie as ct
from crosstie.plugins.chat import Turn, next_turn
from crosstie.plugins.files import PromptTooLong
from crosstie.plugins.generation import ContextExceeded, Grammar
from crosstie.plugins.server.choices import ChatChoice, Choice, TextChoice
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.replies import Reply
from crosstie.plugins.server.schemas import Chat, Completion, Conversation, Generation, Tokenize
from crosstie.plugins.server.settings import Settings, read
from crosstie.plugins.server.worker import Job, Worker

Result = TypeVar("Result")


async def prepared(param: str, work: Callable[[], Result]) -> Result:
    """Work on a request, on another thread. What goes wrong in it is the fault of this parameter."""
    try:
        return await asyncio.to_thread(work)
    except ApiError:
        raise
    except ct.Error as error:
        code = "context_length_exceeded" if isinstance(error, ContextExceeded | PromptTooLong) else "invalid_value"
        raise ApiError(400, code, str(error), param) from None


class GeneratingRoutes:
    def __init__(self, worker: Worker, settings: Settings) -> None:
        assert worker.engine.tokenizer is not None
        self._worker, self._settings, self._engine, self._tokenizer = (
            worker,
            settings,
            worker.engine,
            worker.engine.tokenizer,
        )
        self._watchers: set[asyncio.Task[None]] = set()

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/chat/completions")(self.chat)
        router.post("/v1/completions")(self.completion)
        router.post("/tokenize")(self.tokenize)

    async def chat(self, request: Request) -> Response:
        asked = await read(request, Chat, self._settings)
        self._worker.require_room(asked.n)

        def checked_turn() -> Turn:
            turn = self._turn(asked, self._engine.context, schema=asked.response_format.enforced)
            self._engine.validate(turn.prompt_ids)
            return turn

        turn = await prepared("messages", checked_turn)
        options = {
            "grammar": turn.grammar,
            "spelt": turn.spelt,
            "logprobs": asked.top_logprobs if asked.logprobs else None,
        }
        choices = [ChatChoice(index, self._tokenizer, asked.logprobs, turn.parser()) for index in range(asked.n)]
        return await self._reply(request, asked, turn.prompt_ids, choices, options)

    async def completion(self, request: Request) -> Response:
        asked = await read(request, Completion, self._settings)
        self._worker.require_room(asked.n)

        def checked_ids() -> list[int]:
            ids = (
                self._tokenizer.encode(asked.prompt, self._engine.context)
                if isinstance(asked.prompt, str)
                else asked.prompt
            )
            self._engine.validate(ids)
            return ids

        ids, schema = await prepared("prompt", checked_ids), asked.response_format.enforced
        grammar = (
            None if schema is None else await prepared("response_format", lambda: Grammar.json(self._tokenizer, schema))
        )
        choices = [TextChoice(index, self._tokenizer, asked.logprobs is not None) for index in range(asked.n)]
        return await self._reply(request, asked, ids, choices, {"grammar": grammar, "logprobs": asked.logprobs})

    async def tokenize(self, request: Request) -> Response:
        asked = await read(request, Tokenize, self._settings)
        texts = [text for text in (asked.content, asked.prompt) if text is not None]
        if len(texts) + bool(asked.messages) != 1:
            raise ApiError(400, "invalid_value", "give one of content, prompt and messages", "content")

        def counted() -> Response:
            tokens = self._tokenizer.encode(texts[0]) if texts else self._turn(asked, None).prompt_ids
            leads = asked.add_special if asked.content is not None else asked.add_special_tokens
            if texts and not leads and tokens[:1] == self._tokenizer.encode(""):
                tokens = tokens[1:]
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": self._engine.context})

        return await prepared("content" if texts else "messages", counted)

    def _turn(self, asked: Conversation, context: int | None, **options: Any) -> Turn:
        messages = [message.for_template() for message in asked.messages]
        return next_turn(self._tokenizer, messages, context, **asked.turn_options(), **options)

    async def _reply(
        self, request: Request, asked: Generation, ids: list[int], choices: Sequence[Choice], options: dict[str, Any]
    ) -> Response:
        if any(int(token) >= self._engine.vocabulary for token in asked.logit_bias):
            raise ApiError(
                400, "invalid_value", f"the model has tokens 0 to {self._engine.vocabulary - 1}", "logit_bias"
            )
        if asked.ignore_eos and options["grammar"]:
            raise ApiError(400, "invalid_value", "ignore_eos cannot go with tools or a response_format", "ignore_eos")
        options |= {"max_tokens": asked.max_tokens, "stop": asked.stop, "ignore_eos": asked.ignore_eos}
        samplings = await prepared("logit_bias", lambda: [asked.sampling(choice.index) for choice in choices])
        job = Job(ids, [options | {"sampling": sampling} for sampling in samplings], asked.stream)
        self._worker.submit(job)
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        reply = Reply(job, choices, self._settings.name, asked.stream_options.include_usage)
        request.state.usage = reply.usage
        if asked.stream:
            return StreamingResponse(
                reply.events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
            )
        return Response(await reply.whole(), media_type="application/json")

    async def _cancel_on_disconnect(self, request: Request, job: Job) -> None:
        # After the body, the only message is a disconnect, which also comes when the response is complete.
        await request.receive()
        self._worker.cancel(job)
