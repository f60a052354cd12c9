"""The workloads in JAX, each step under one `jit`, with its state donated."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from workloads import CONTEXT, HEADS, HIDDEN, LAYERS, VOCAB, WIDTH, Run

Tree = Any
Pair = tuple[Array, Array]

KEYS: Iterator[Array] = (jax.random.key(seed) for seed in itertools.count())


def normal(*shape: int) -> Array:
    return jax.random.normal(next(KEYS), shape)


def new_linear(inputs: int, outputs: int) -> Pair:
    return normal(inputs, outputs) * 0.02, jnp.zeros(outputs)


def new_norm() -> Pair:
    return jnp.ones(WIDTH), jnp.zeros(WIDTH)


def linear(layer: Pair, x: Array) -> Array:
    return x @ layer[0] + layer[1]


def norm(layer: Pair, x: Array) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * layer[0] + layer[1]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def gpt_loss(weights: Tree, text: Array, following: Array, key: Array, rate: float) -> Array:
    tokens, positions, blocks, final_norm, head = weights
    keys = iter(jax.random.split(key, 2 * LAYERS))

    def dropout(x: Array) -> Array:
        return jnp.where(jax.random.bernoulli(next(keys), 1 - rate, x.shape), x / (1 - rate), 0) if rate else x

    x = (tokens[text] + positions).reshape(-1, WIDTH)
    for attn_norm, qkv, out, mlp_norm, up, down in blocks:
        q, k, v = linear(qkv, norm(attn_norm, x)).reshape(-1, CONTEXT, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(jnp.tri(CONTEXT, dtype=bool), q @ k.mT / (WIDTH // HEADS) ** 0.5, -jnp.inf)
        x += dropout(linear(out, (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)))
        x += dropout(linear(down, jax.nn.gelu(linear(up, norm(mlp_norm, x)), approximate=True)))
    return cross_entropy(linear(head, norm(final_norm, x)), following.reshape(-1))


def repeated(step: Any, state: Tree, *data: Array) -> Run:
    compiled = jax.jit(step, donate_argnums=0)

    def run() -> float:
        nonlocal state
        state, loss = compiled(state, *data)
        return float(loss)

    return run


def tiny_lm(batch: int, dropout: float) -> Run:
    def new_block() -> tuple[Pair, ...]:
        attention = new_norm(), new_linear(WIDTH, 3 * WIDTH), new_linear(WIDTH, WIDTH)
        return *attention, new_norm(), new_linear(WIDTH, HIDDEN), new_linear(HIDDEN, WIDTH)

    def step(state: Tree, text: Array, following: Array) -> tuple[Tree, Array]:
        weights, means, squares, count = state
        key = jax.random.fold_in(jax.random.key(0, impl="rbg"), count)
        loss, grads = jax.value_and_grad(functools.partial(gpt_loss, rate=dropout))(weights, text, following, key)
        scale = jnp.minimum(1.0, 1.0 / (jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads))) + 1e-6))
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * scale * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * (scale * g) ** 2, squares, grads)
        size, root = 3e-4 / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count)
        weights = jax.tree.map(lambda w, m, v: w * (1 - 3e-6) - size * m / (jnp.sqrt(v) * root + 1e-8), weights, means, squares)
        return (weights, means, squares, count + 1), loss

    tables = normal(VOCAB, WIDTH) * 0.02, normal(CONTEXT, WIDTH) * 0.02
    weights = (*tables, [new_block() for _ in range(LAYERS)], new_norm(), new_linear(WIDTH, VOCAB))
    means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    return repeated(step, (weights, means, squares, jnp.int32(1)), *jax.random.randint(next(KEYS), (2, batch, CONTEXT), 0, VOCAB))


def mlp(batch: int) -> Run:
    def step(weights: Tree, images: Array, labels: Array) -> tuple[Tree, Array]:
        def loss_of(layers: Tree) -> Array:
            return cross_entropy(linear(layers[1], jax.nn.relu(linear(layers[0], images))), labels)

        loss, grads = jax.value_and_grad(loss_of)(weights)
        return jax.tree.map(lambda w, g: w - 0.05 * g, weights, grads), loss

    images, labels = jax.random.uniform(next(KEYS), (batch, 784)), jax.random.randint(next(KEYS), (batch,), 0, 10)
    return repeated(step, (new_linear(784, 128), new_linear(128, 10)), images, labels)


def chain(side: int) -> Run:
    compiled = jax.jit(lambda a, b, c: (jnp.tanh(a * b + c) * jax.nn.sigmoid(a) + 0.5 * b).sum(-1))
    operands = normal(side, side), normal(side, side), normal(side)
    return lambda: compiled(*operands).block_until_ready()


def gemm(m: int, k: int, n: int) -> Run:
    compiled, a, b = jax.jit(jnp.matmul), normal(m, k), normal(k, n)
    return lambda: compiled(a, b).block_until_ready()
