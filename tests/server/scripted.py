"""A Llama whose next token depends on its last one alone, so that it recites a given reply."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

END, REPLY, ANSWER = "<|end|>", "<|reply|>", "<|answer|>"
ANSWER_TEXT = "It is sunny."
CONTEXT = 1 << 17
SIZE = 288


def byte_tokens() -> list[str]:
    """GPT-2's spelling of each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def write_model(folder: Path, call: str, reply: list[str], special: list[str]) -> None:
    """The template writes a call of the function `f` as `call` says. The model's first reply is the tokens `reply`, which must
    differ from each other, and after a tool's result it is `ANSWER_TEXT`. Any other token is repeated for ever."""
    added = [END, REPLY, ANSWER, ANSWER_TEXT, *reply]
    ids = {token: id for id, token in enumerate(byte_tokens() + added)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = [END, REPLY, ANSWER, *special]
    tokenizer = {
        "added_tokens": [{"id": ids[token], "content": token, "special": token in special, **flags} for token in added],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: ids[token] for token in byte_tokens()}, "merges": []},
    }
    template = (
        "{{ tools | tojson }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
        "{% for call in message.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|answer|>' if messages[-1].role == 'tool' else '<|reply|>' }}{% endif %}"
    )
    config = {
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": SIZE,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": ids[END],
    }

    # Each token is a unit vector, the layer adds nothing to it, and the head maps it to its successor.
    embedding = np.eye(len(ids), SIZE, dtype=np.float32)
    successors = list(range(len(ids)))
    for token, successor in [*pairwise([REPLY, *reply, END]), *pairwise([ANSWER, ANSWER_TEXT, END])]:
        successors[ids[token]] = ids[successor]
    head = np.zeros_like(embedding)
    head[successors, range(len(ids))] = 3
    weights = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        weights[f"model.{name}.weight"] = np.ones(SIZE, np.float32)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        shape = (SIZE, 8) if name in ["self_attn.o", "mlp.down"] else (8, SIZE)
        weights[f"model.layers.0.{name}_proj.weight"] = np.zeros(shape, np.float32)

    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template)
