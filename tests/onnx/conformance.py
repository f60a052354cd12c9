"""Holds `examples/onnx` to the single-node tests of Python's `onnx`, and to ONNX Runtime on whole models.

Usage: `python conformance.py BUILT_EXAMPLE [nodes] [models] [tools] [speech]`. The tests in `passing.txt` must pass, and all
others must be refused by name or draw random numbers. When an operator is added, the script prints the names to add to that list.
"""

import collections
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Arrays = dict[str, Any]

PASSING = Path(__file__).with_name("passing.txt")


def run(example: str, model: Path, inputs: Arrays, folder: Path) -> Arrays | str:
    """The outputs, or the line that says why there are none."""
    np.savez(folder / "in.npz", **{name: widened(array) for name, array in flattened(inputs).items()})
    done = subprocess.run([example, model, folder / "in.npz", folder / "out.npz"], capture_output=True, text=True)
    return dict(np.load(folder / "out.npz")) if done.returncode == 0 else done.stderr.strip()


def flattened(values: Arrays) -> Arrays:
    """With an entry for each tensor of a sequence, and none for an optional value that is absent."""
    tensors = {name: value for name, value in values.items() if value is not None and not isinstance(value, list)}
    sequences = {name: value for name, value in values.items() if isinstance(value, list)}
    return tensors | {f"{name}.{at}": tensor for name, value in sequences.items() for at, tensor in enumerate(value)}


def widened(value: Any) -> Any:
    """As an array that an npz file can hold. A model that takes anything else is refused before it reads one."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OUS":
        return np.zeros(1)
    if value.dtype.type.__module__ == "numpy":
        return value
    return value.astype({"int": np.int8, "uint": np.uint8}.get(value.dtype.name[:-1], np.float32))


def agrees(got: Any, expected: Any, case: Any) -> bool:
    is_bfloat = getattr(expected, "data_type", None) == onnx.TensorProto.BFLOAT16 or "bfloat" in str(
        getattr(expected, "dtype", "")
    )
    expected = widened(expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    # As in the package's own runner.
    rtol = max(case.rtol, 2**-6) if is_bfloat else case.rtol
    return bool(np.allclose(got, expected, rtol, case.atol, True) if got.dtype.kind == "f" else np.array_equal(got, expected))


def is_possible(got: Arrays, inputs: list[Any], case: Any) -> bool:
    """For a random operator, whose test expects the very numbers of NumPy's generator. `tests/suite` checks their odds."""
    outputs, expected = [got[port.name] for port in case.model.graph.output], case.data_sets[0][1]
    if [(y.shape, y.dtype) for y in outputs] != [(y.shape, y.dtype) for y in expected]:
        return False
    if case.name.startswith("test_bernoulli"):
        return bool(np.isin(outputs[0], [0, 1]).all())
    is_kept = outputs[1] if len(outputs) > 1 else outputs[0] != 0
    return bool(0 < is_kept.mean() < 1 and np.allclose(outputs[0], inputs[0] * is_kept / (1 - inputs[1])))


def nodes(example: str, folder: Path) -> bool:
    from onnx.backend.test.case.node import collect_testcases

    outcomes = collections.defaultdict(list)
    for case in (case for case in collect_testcases(None) if "_expanded" not in case.name):
        onnx.save(case.model, folder / "model.onnx")
        (inputs, expected), graph = case.data_sets[0], case.model.graph
        got = run(example, folder / "model.onnx", {port.name: x for port, x in zip(graph.input, inputs, strict=True)}, folder)
        wanted = flattened({port.name: y for port, y in zip(graph.output, expected, strict=True)})
        if isinstance(got, str):
            is_named = "not implemented" in got and len(got.splitlines()) == 1
            outcomes["refused" if is_named else "failed"].append(f"{case.name}: {got}")
        elif case.name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in case.name:
            outcomes["random" if is_possible(got, inputs, case) else "failed"].append(f"{case.name}: an impossible value")
        elif got.keys() == wanted.keys() and all(agrees(got[name], y, case) for name, y in wanted.items()):
            outcomes["passed"].append(case.name)
        else:
            outcomes["failed"].append(f"{case.name}: a wrong value")
    listed, passed = set(PASSING.read_text().split()), set(outcomes["passed"])
    problems = outcomes["failed"] + [f"{name}: in {PASSING.name}, but does not pass" for name in sorted(listed - passed)]
    problems += [f"{name}: passes, but is not in {PASSING.name}" for name in sorted(passed - listed)]
    print(*problems, {outcome: len(cases) for outcome, cases in outcomes.items()}, sep="\n")
    return not problems


def exported(folder: Path) -> Iterator[tuple[Path, list[Arrays]]]:
    """Models, each with inputs of several sizes."""
    import timm
    import torch
    import transformers as hf
    from huggingface_hub import hf_hub_download

    rng = np.random.default_rng(0)

    def texts(batch: int, length: int) -> Arrays:
        mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
        ids = {"input_ids": rng.integers(0, 30000, mask.shape), "token_type_ids": rng.integers(0, 2, mask.shape)}
        return ids | {"attention_mask": mask.astype(np.int64)}

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    yield Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), [texts(1, 1), texts(3, 17), texts(2, 200)]

    class Speech(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

        def forward(self, mel: Any, tokens: Any) -> Any:
            return self.model(mel, decoder_input_ids=tokens, use_cache=False).logits

    torch.manual_seed(0)
    mobile = timm.create_model("mobilenetv3_small_100")
    # With their first statistics, its norms would let the signal fade to nothing.
    for _ in range(30):
        mobile(torch.randn(4, 3, 64, 64))
    images = [{"x": normal(batch, 3, side, side)} for batch, side in [(2, 224), (1, 224), (3, 96)]]
    speech = [{"mel": normal(batch, 80, 3000), "tokens": rng.integers(0, 50000, (batch, n))} for batch, n in [(2, 5), (1, 12)]]
    sequences = [{"x": normal(batch, length, 16)} for batch, length in [(2, 7), (1, 1), (5, 60)]]
    any_size = {"x": {0: "batch", 2: "height", 3: "width"}}
    models = [
        ("mobilenetv3", mobile, images, any_size),
        ("resnet50", timm.create_model("resnet50.a1_in1k", pretrained=True), images, any_size),
        ("whisper", Speech(), speech, {"mel": {0: "batch"}, "tokens": {0: "batch", 1: "length"}}),
        ("lstm", torch.nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True), sequences, {"x": {0: "batch", 1: "length"}}),
    ]
    for name, model, inputs, axes in models:
        example = tuple(torch.from_numpy(array) for array in inputs[0].values())
        # The newer exporter fixes the length of an LSTM, and the older one cannot export Whisper.
        for dynamo in {"lstm": [False], "whisper": [True]}.get(name, [False, True]):
            path = folder / f"{name}{'_dynamo' if dynamo else ''}.onnx"
            torch.onnx.export(
                model.eval(), example, path, input_names=list(axes), dynamic_axes=axes, dynamo=dynamo, verbose=False
            )
            yield path, inputs


def in_stages(path: Path, cuts: list[str], inputs: Arrays, folder: Path) -> tuple[Path, Arrays]:
    """The model with each of `cuts` as an output, and with its readers taking ONNX Runtime's value of it as an input."""
    import onnxruntime

    model = onnx.load(path)
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in cuts)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(cuts, inputs)
    given = {name: f"stage{at}" for at, name in enumerate(cuts)}
    for node in model.graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in given.values())
    onnx.save(model, folder / "stages.onnx")
    return folder / "stages.onnx", inputs | dict(zip(given.values(), values, strict=True))


def voices(example: str, folder: Path) -> Iterator[tuple[Path, list[Arrays]]]:
    """The same for text to speech. Each says "hello world" in its own phonemes."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    def speak(path: Path, inputs: Arrays) -> Any:
        got = run(example, path, inputs, folder)
        if isinstance(got, str):
            raise SystemExit(got)
        (wave,) = got.values()
        assert np.isfinite(wave).all(), f"{path.name} gives NaN"
        return wave

    piper = Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    ids = [1, 0, *(n for phoneme in [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17] for n in (phoneme, 0)), 2]
    text = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    # The first and the last of its scales are those of its noise.
    noisy = text | {"scales": np.array([0.667, 1, 0.8], np.float32)}
    assert not np.array_equal(speak(piper, noisy), speak(piper, noisy)), "piper draws no new noise"
    yield piper, [text | {"scales": np.array([0, 1, 0], np.float32)}]

    kokoro = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    text = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]])}
    text |= {"style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
    assert speak(kokoro, text).shape == onnxruntime.InferenceSession(kokoro).run(None, text)[0].shape
    # It takes sines of phases that reach 1e5, and then the angles of bins that hold only rounding errors. So only the
    # stages between those steps can be compared closely.
    cuts = ["Unsqueeze", "generator/m_source/l_sin_gen/Resize_1", "generator/STFT"]
    path, inputs = in_stages(kokoro, [f"/decoder/decoder/{name}_output_0" for name in cuts], text, folder)
    yield path, [inputs]


def compared(example: str, folder: Path, cases: Iterable[tuple[Path, list[Arrays]]], allowed: float = 1e-4) -> bool:
    import onnxruntime

    errors = []
    for path, all_inputs in cases:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for inputs in all_inputs:
            got = run(example, path, inputs, folder)
            if isinstance(got, str):
                raise SystemExit(got)
            for port, wanted in zip(session.get_outputs(), session.run(None, inputs), strict=True):
                assert got[port.name].shape == wanted.shape, f"{path.name} {port.name} has the shape {got[port.name].shape}"
                errors.append(np.abs(got[port.name] - wanted).max() / np.abs(wanted).max())
                print(f"{path.name} {port.name} {wanted.shape}: {errors[-1]:.1e} of the largest value", flush=True)
    return all(error < allowed for error in errors)


def models(example: str, folder: Path) -> bool:
    return compared(example, folder, exported(folder))


def tools(example: str, folder: Path) -> bool:
    """MiniLM as ONNX Runtime's optimizer, converter and quantizers leave it."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers import float16, optimizer

    source, quantized = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in ["model", "model_quantized"])
    optimized, halved, in_4_bits = (folder / f"minilm_{name}.onnx" for name in ["optimized", "f16", "q4"])
    optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(optimized))
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), halved)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, in_4_bits)
    mask = (np.arange(17) < np.array([[17], [9], [3]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, 30000, mask.shape)
    inputs = [{"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}]
    # An f16 is rounded by 5e-4. In 8 bits, a last bit decides how an activation is rounded, and the layers magnify that:
    # ONNX Runtime with and without its optimizations differs by 1e-2.
    cases = [(optimized, 1e-4), (in_4_bits, 1e-4), (halved, 1e-3), (Path(quantized), 3e-2)]
    return all([compared(example, folder, [(path, inputs)], allowed) for path, allowed in cases])


def speech(example: str, folder: Path) -> bool:
    return compared(example, folder, voices(example, folder))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"nodes": nodes, "models": models, "tools": tools, "speech": speech}
        verdicts = [parts[name](sys.argv[1], Path(scratch)) for name in sys.argv[2:] or parts]
    sys.exit(not all(verdicts))
