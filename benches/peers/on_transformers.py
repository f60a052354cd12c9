"""The workloads of pretrained models in transformers and PEFT. All but SmolLM2 have random weights."""

import peft
import torch
import transformers
from on_torch import autocast, clipped_adamw, training
from torch import Tensor, nn
from torch.nn import functional
from workloads import Run


def llama1b(dtype: torch.dtype) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def adapted(base: nn.Module, length: int, compiled: bool, mixed: bool) -> Run:
    """A step of rank-8 adapters on every linear layer."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    tokens = torch.randint(49152, (1, length + 1))

    def loss() -> Tensor:
        return functional.cross_entropy(model(tokens[:, :-1], use_cache=False).logits[0], tokens[0, 1:])

    return training(loss, clipped_adamw(model, 5e-4), model, compiled, mixed)


def inference(model: nn.Module, forward: Run, compiled: bool, mixed: bool) -> Run:
    model.eval()
    if compiled:
        forward = torch.compile(forward)

    def run() -> object:
        with torch.no_grad(), autocast(model, mixed):
            return forward()

    return run


def lora(length: int, compiled: bool = False, mixed: bool = False) -> Run:
    base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return adapted(base, length, compiled, mixed)


def llama1b_lora(length: int, compiled: bool = False, mixed: bool = False) -> Run:
    """Frozen weights in bf16 are what autocast would make of them at each step."""
    return adapted(llama1b(torch.bfloat16 if mixed else torch.float32), length, compiled, mixed)


def llama1b_prompt(length: int, compiled: bool = False, mixed: bool = False) -> Run:
    """It fills a cache, and chooses the next token."""
    model, tokens = llama1b(torch.bfloat16), torch.randint(49152, (1, length))
    return inference(model, lambda: model(tokens, logits_to_keep=1).logits.argmax(-1), compiled, mixed)


def minilm(batch: int, length: int, compiled: bool = False, mixed: bool = False) -> Run:
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12)
    model, tokens = transformers.BertModel(config, add_pooling_layer=False), torch.randint(30522, (batch, length))
    return inference(model, lambda: functional.normalize(model(tokens).last_hidden_state.mean(1)), compiled, mixed)
