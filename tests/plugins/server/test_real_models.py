"""Real clients and real models, through `crosstie serve`."""

import json
from typing import Literal

import numpy as np
import pytest

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather in a city", "parameters": CITY},
}


@pytest.fixture(scope="module")
def client(real):
    return openai.OpenAI(
        base_url=real, api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def chat(client, messages, **options):
    return client.chat.completions.create(
        model="any", messages=messages, temperature=0, **{"max_tokens": 60} | options
    ).choices[0]


def test_the_openai_client_finishes_a_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asked = chat(client, messages, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False).message
    (call,) = asked.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    messages += [asked, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and sunny in Oslo."}]
    answer = chat(client, messages, tools=[WEATHER], tool_choice="none").message
    assert not answer.tool_calls and "17" in answer.content


def test_an_agent_library_finishes_a_tool_loop(client):
    smolagents, asked = pytest.importorskip("smolagents"), []

    class Weather(smolagents.Tool):
        name, description, output_type = "weather", "The weather in a city", "string"
        inputs = {"city": {"type": "string", "description": "The city", "enum": ["Paris", "Oslo"]}}

        def forward(self, city: Literal["Paris", "Oslo"]):
            asked.append(city)
            return "17 degrees"

    class Model(smolagents.OpenAIModel):
        """A model this small does not know when to stop, so it is told which tool comes next."""

        def generate(self, *args, **options):
            chosen = {"type": "function", "function": {"name": "final_answer" if asked else "weather"}}
            return super().generate(*args, tool_choice=chosen, **options)

    model = Model("any", api_base=str(client.base_url), api_key="none", temperature=0, max_tokens=200)
    model.client = client
    result = smolagents.ToolCallingAgent([Weather()], model, max_steps=3, verbosity_level=0).run(
        "What is the weather in Oslo?", return_full_result=True
    )
    assert (asked, result.state) == (["Oslo"], "success") and result.output


def test_a_message_is_continued(client):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert (
        chat(client, messages, max_tokens=2, extra_body={"continue_final_message": True}).message.content == " Paris."
    )


def test_embeddings_are_near_for_near_meanings(client):
    texts = ["A man is eating food.", "Someone has a meal.", "The stock market fell."]
    vectors = np.array([each.embedding for each in client.embeddings.create(model="any", input=texts).data])
    alone = client.embeddings.create(model="any", input=texts[1], encoding_format="float")
    np.testing.assert_allclose(alone.data[0].embedding, vectors[1], atol=1e-6)
    same, near, far = vectors @ vectors[0]
    assert same == pytest.approx(1) and near > 0.4 > 0.2 > far and alone.usage.prompt_tokens == 7
    for options, message in (
        ({"input": "word " * 600}, "602 tokens"),
        ({"input": "a", "dimensions": 8}, "384 dimensions"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            client.embeddings.create(model="any", **options)
