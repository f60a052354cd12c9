"""A real model's replies, against those of transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from launch import Server, serve
from schemas import SCHEMAS, SMALL, WORD, record

FACTS = json.loads((Path(__file__).parent.parent / "fixtures/server.json").read_text(encoding="utf-8"))
CAPITAL, _, JAPANESE, STORY, _ = CHATS = FACTS["chats"]
GREEDY = {"model": FACTS["model"], "temperature": 0, "max_tokens": FACTS["max_tokens"]}
PLACES = 512


def assert_close(got: Any, expected: Any, tolerance: float = 1e-3) -> None:
    assert np.shape(got) == np.shape(expected), (got, expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


def ask(server: Server, chat: dict[str, Any], **settings: Any) -> Any:
    return server.client.chat.completions.create(**{**GREEDY, "messages": chat["messages"], **settings})


def reply(server: Server, chat: dict[str, Any], stream: bool = False, **settings: Any) -> tuple[str, str]:
    """Its text, and why it has ended."""
    if not stream:
        choice = ask(server, chat, **settings).choices[0]
        return choice.message.content, choice.finish_reason
    choices = [chunk.choices[0] for chunk in ask(server, chat, stream=True, **settings)]
    assert choices[0].delta.role == "assistant" and not any(choice.finish_reason for choice in choices[:-1])
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def greedy_replies(server: Server) -> None:
    def check(chat: dict[str, Any], stream: bool) -> None:
        assert reply(server, chat, stream) == (chat["text"], "stop" if chat["has_ended"] else "length")

    with ThreadPoolExecutor(2 * len(CHATS)) as pool:
        list(pool.map(check, CHATS * 2, [False] * len(CHATS) + [True] * len(CHATS)))
    *_, last = ask(server, CAPITAL, stream=True, stream_options={"include_usage": True})
    for usage in [ask(server, CAPITAL).usage, last.usage]:
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(CAPITAL["prompt_tokens"]), len(CAPITAL["tokens"]))
        assert usage.prompt_tokens_details.cached_tokens == 32
    assert [model.id for model in server.client.models.list()] == [FACTS["model"], FACTS["embedder"]]
    assert server.client.models.retrieve(FACTS["model"]).id == FACTS["model"]


def stop_strings(server: Server) -> None:
    # From within one token to within the next but one.
    stop = STORY["pieces"][1][-2:] + STORY["pieces"][2] + STORY["pieces"][3][:3]
    for stream in [False, True]:
        assert reply(server, STORY, stream, stop=["never", stop]) == (STORY["text"].split(stop)[0], "stop")
        assert reply(server, CAPITAL, stream, stop="Paris. And") == (CAPITAL["text"], "stop")


def logprobs(server: Server) -> None:
    settings = {"logprobs": True, "top_logprobs": 3}
    streamed = [row for chunk in ask(server, JAPANESE, stream=True, **settings) for row in chunk.choices[0].logprobs.content]
    for rows in [ask(server, JAPANESE, **settings).choices[0].logprobs.content, streamed]:
        assert_close([row.logprob for row in rows], JAPANESE["logprobs"])
        assert_close([[top.logprob for top in row.top_logprobs] for row in rows], JAPANESE["top_logprobs"])
        assert b"".join(bytes(row.bytes) for row in rows).decode() == JAPANESE["text"]


def completions(server: Server) -> None:
    case, create = FACTS["completion"], server.client.completions.create
    answer = create(**GREEDY, prompt=[case["prompt"]] * 2, n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == [(index, case["text"]) for index in range(4)]
    assert answer.usage and answer.usage.total_tokens == 2 * len(case["prompt_tokens"]) + 4 * len(case["tokens"])
    assert "".join(chunk.choices[0].text for chunk in create(**GREEDY, prompt=case["prompt_tokens"], stream=True)) == case["text"]
    for max_tokens in [0, 3]:
        choice: Any = create(**{**GREEDY, "max_tokens": max_tokens}, prompt=case["prompt"], echo=True, logprobs=1).choices[0]
        assert choice.text == case["prompt"] + "".join(case["pieces"][:max_tokens])
        first, *rest = choice.logprobs.token_logprobs
        assert first is None
        assert_close(rest, case["prompt_logprobs"] + case["logprobs"][:max_tokens])
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert choice.text[offset:].startswith(token)


def sampling(server: Server) -> None:
    def samples(**settings: Any) -> list[str]:
        return [
            choice.message.content for choice in ask(server, STORY, **{"temperature": 1.5, "max_tokens": 6, **settings}).choices
        ]

    seeded = samples(seed=-7, n=3)
    assert seeded == samples(seed=-7, n=3) and len(set(seeded)) == 3 and seeded != samples(seed=70, n=3)
    assert samples(top_p=0) == samples(extra_body={"top_k": 1}) == ["".join(STORY["pieces"][:6])]
    token, piece = STORY["tokens"][3], STORY["pieces"][3]
    assert samples(logit_bias={token: 100}) == [piece * 6]

    for penalty in ["presence_penalty", "frequency_penalty"]:
        texts = [reply(server, STORY, max_tokens=16, extra_body={penalty: value})[0] for value in [0, -2]]
        assert texts[0] == "".join(STORY["pieces"][:16]) != texts[1], penalty


def schemas(server: Server) -> None:
    def check(seed: int) -> None:
        chat = {"messages": [{"role": "user", "content": "Describe someone."}]}
        format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[seed], "strict": True}}
        text, reason = reply(server, chat, seed % 2 == 0, response_format=format, temperature=0.7, seed=seed, max_tokens=300)
        assert reason == "stop", text
        jsonschema.validate(json.loads(text), SCHEMAS[seed], format_checker=jsonschema.FormatChecker())

    assert len(SCHEMAS) == 20
    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        list(pool.map(check, range(len(SCHEMAS))))
    assert reply(server, CAPITAL, response_format={"type": "json_object"}, max_tokens=2)[0].startswith("{")
    assert re.fullmatch("[0-9]{3} (km|mi)", reply(server, CAPITAL, extra_body={"guided_regex": "[0-9]{3} (km|mi)"})[0])


def required_calls(server: Server) -> None:
    parameters = {"age": {**record(years={"$ref": "#/$defs/small"}), "$defs": {"small": SMALL}}, "city": record(name=WORD)}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in parameters.items()]
    for tool_choice, names in [("required", ["age", "city"]), ({"type": "function", "function": {"name": "age"}}, ["age"])]:
        choice = ask(server, CAPITAL, tools=tools, tool_choice=tool_choice, max_tokens=100).choices[0]
        [call] = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and choice.message.content is None and call.function.name in names
        jsonschema.validate(json.loads(call.function.arguments), parameters[call.function.name])


def embeddings(server: Server) -> None:
    # Unless it is told a format, the client asks for base64.
    formats: list[dict[str, Any]] = [{}, {"encoding_format": "float"}]
    for format in formats:
        answer = server.client.embeddings.create(model=FACTS["embedder"], input=FACTS["sentences"] * 7, **format)
        assert [item.index for item in answer.data] == list(range(21))
        assert_close([item.embedding for item in answer.data], FACTS["embeddings"] * 7, 1e-5)
        assert answer.usage.prompt_tokens == 7 * FACTS["sentence_tokens"]


def many_clients(server: Server) -> None:
    max_tokens = 5

    def client(number: int) -> None:
        chat, stream = CHATS[[0, 1, 3, 4][number // 6 % 4]], number % 2 == 0
        if number % 3 > 0:
            expected = "".join(chat["pieces"][:max_tokens]).removesuffix("<|im_end|>")
            assert reply(server, chat, stream, max_tokens=max_tokens)[0] == expected
            return
        body = {"messages": chat["messages"], "stream": stream, "ignore_eos": True}
        with server.send("chat/completions", body) as connection:
            # It hangs up in the middle of its reply, which has begun once a later request has been answered.
            if stream:
                assert connection.recv(1)
            else:
                reply(server, chat, max_tokens=1)

    # The first round fills the cache and the allocator's pools.
    sizes = []
    for _ in range(2):
        with ThreadPoolExecutor(200) as pool:
            list(pool.map(client, range(200)))
        server.wait_until_idle(PLACES)
        sizes.append(server.resident_mib())
    print(f"  {sizes[0]:.0f} MiB after 200 clients, and {sizes[1]:.0f} MiB after 200 more")
    # One page of the cache for each client that hangs up would be 94 MiB.
    assert sizes[1] - sizes[0] < 24
    assert reply(server, STORY)[0] == STORY["text"]


def check(binary: Path) -> None:
    with serve(binary, "--model", FACTS["model"], "--embedding-model", FACTS["embedder"], "--cache-budget", "2048") as server:
        for part in [
            greedy_replies,
            stop_strings,
            logprobs,
            completions,
            sampling,
            schemas,
            required_calls,
            embeddings,
            many_clients,
        ]:
            print(part.__name__, flush=True)
            part(server)
