"""Tool calls, and what clients do to a server, on models whose replies are known and take no time."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
from launch import Server, serve
from scripted import ANSWER_TEXT, CONTEXT, write_model

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS: Any = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
QUESTION: Any = [{"role": "user", "content": "How is the weather?"}]
ARGUMENTS = ['{"ci', 'ty": "12', '", "days": 2}']
# How a template writes a call, the tokens of a reply with one, and those of them that are special.
FORMATS: dict[str, tuple[str, list[str], list[str]]] = {
    "Qwen3": (
        "<tool_call>{{ f | tojson }}</tool_call>",
        ["Wait.", "\n<tool", "_call>\n", '{"name": "weather", "arguments": ', *ARGUMENTS, "}\n", "</tool_call>"],
        [],
    ),
    "Qwen3.5": (
        "<tool_call><function={{ f.name }}>{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>",
        ["Wait.", "\n\n<tool_call>", "\n<function=weather>\n<parameter=city>\n12", "\n</parameter>\n<parameter=days>\n2"]
        + ["\n</parameter>\n</function>\n", "</tool_call>"],
        [],
    ),
    "Llama 3": (
        '<|python_tag|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }',
        ["Wait.", "<|python_tag|>", '{"name": "weather", "parameters": ', *ARGUMENTS, " }"],
        ["<|python_tag|>"],
    ),
    "Mistral": (
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ["Wait.", "[TOOL_CALLS]", "weather", "[ARGS]", *ARGUMENTS],
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
}
ENDLESS = {"prompt": "x", "max_tokens": CONTEXT}
PLACES = 20


@contextmanager
def scripted(binary: Path, format: str, key: str | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), *FORMATS[format])
        with serve(binary, "--model", folder, "--queue", str(PLACES), key=key) as server:
            yield server


@contextmanager
def refused(kind: type[openai.APIStatusError], param: str | None = None) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert error.param == param and error.type, error
    else:
        raise AssertionError(f"no {kind.__name__}")


def tool_calls(server: Server) -> None:
    chat = server.client.chat.completions
    with chat.stream(model="any", messages=QUESTION, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    answers: list[Any] = [chat.create(model="any", messages=QUESTION, tools=TOOLS), streamed]
    for answer in answers:
        message = answer.choices[0].message
        [call] = message.tool_calls
        assert (message.content, answer.choices[0].finish_reason) == ("Wait.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "12", "days": 2})
        messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}]
        assert chat.create(model="any", messages=messages, tools=TOOLS).choices[0].message.content == ANSWER_TEXT
    assert not chat.create(model="any", messages=QUESTION, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
    cut = chat.create(model="any", messages=QUESTION, tools=TOOLS, max_tokens=4).choices[0]
    assert cut.finish_reason == "length" and not cut.message.tool_calls
    with refused(openai.BadRequestError, "tool_choice"):
        chat.create(model="any", messages=QUESTION, tools=TOOLS, response_format={"type": "json_object"})


def hanging_up(server: Server) -> None:
    for stream in [False, True]:
        before = server.health()["generated_tokens"]
        with server.send("completions", {**ENDLESS, "stream": stream, "n": PLACES}):
            server.wait_until(lambda health: health["running"] == PLACES)
            with refused(openai.RateLimitError):
                server.client.completions.create(model="any", prompt="x")
        # Had they gone on, each would have filled the context.
        assert server.wait_until_idle(PLACES)["generated_tokens"] - before < PLACES * (CONTEXT - 2)
        assert server.client.completions.create(model="any", prompt="x", max_tokens=3).choices[0].text == "xxx"


def a_client_that_does_not_read(server: Server) -> None:
    # Its 10 MB are more than the sockets hold.
    total = server.health()["generated_tokens"] + 16 * 800
    with server.send("completions", {"prompt": "x", "stream": True, "n": 16, "max_tokens": 800, "logprobs": 20}):
        server.wait_until(lambda health: health["generated_tokens"] == total)
        assert server.client.completions.create(model="any", prompt="y", max_tokens=3).choices[0].text == "yyy"
    server.wait_until_idle(PLACES)


def check(binary: Path) -> None:
    for format in FORMATS:
        print(f"tool_calls of {format}", flush=True)
        with scripted(binary, format, key="a-key-for-tests") as server:
            tool_calls(server)
            with refused(openai.AuthenticationError):
                server.client.with_options(api_key="another").models.list()
    with scripted(binary, "Qwen3") as server:
        for part in [hanging_up, a_client_that_does_not_read]:
            print(part.__name__, flush=True)
            part(server)
        with refused(openai.APIStatusError):
            server.client.completions.create(model="any", prompt="x" * (8 << 20))
