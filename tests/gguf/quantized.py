"""Holds `generate --score` on SmolLM2 from `llama-quantize` to transformers on the same decoded weights.

Usage: `python quantized.py BUILT_GENERATE TEXT_FILE`, with llama.cpp's programs on the path.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With an importance matrix, Q4_0 has some matrices in Q4_1.
KINDS = ["Q4_K_M", "IQ4_XS", "Q4_0"]
TOLERANCE = 0.02


def convert(path: Path) -> None:
    """The model in f32, as llama.cpp lays it out."""
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)

    tokenizer = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType.CONTROL if at in special else gguf.TokenType.NORMAL for at in range(len(vocabulary))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if "q_proj" in name or "k_proj" in name:
            # The two features that a rope turns together become neighbours.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"error: {command[0]} failed:\n{done.stderr}")
    return done.stdout


def main(generate: str, corpus: str, folder: Path) -> bool:
    whole, importance, opening = folder / "f32.gguf", folder / "importance.gguf", folder / "opening.txt"
    opening.write_bytes(Path(corpus).read_bytes()[:1000])
    tokens = hf.AutoTokenizer.from_pretrained(MODEL)(opening.read_text(), return_tensors="pt").input_ids
    convert(whole)
    run("llama-imatrix", "-m", whole, "-f", opening, "-c", "64", "-o", importance)
    differences = []
    for kind in KINDS:
        path = folder / f"{kind}.gguf"
        run("llama-quantize", *(["--imatrix", str(importance)] if kind == "Q4_0" else []), whole, path, kind)
        model = hf.AutoModelForCausalLM.from_pretrained(folder, gguf_file=path.name, dtype=torch.float32)
        with torch.no_grad():
            wanted = model(tokens, labels=tokens).loss.item()
        got = float(run(generate, "--model", path, "--score", opening).split()[-1])
        types = sorted({tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors})
        print(f"{kind}, with {', '.join(types)}: {got:.5f}, and {wanted:.5f} in transformers", flush=True)
        differences.append(abs(got - wanted))
    return max(differences) < TOLERANCE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1], sys.argv[2], Path(scratch)))
