"""all-MiniLM-L6-v2 in ONNX Runtime, from the file that `SHAPEWISE_MINILM_ONNX` names or else from the hub."""

import os

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from workloads import Run


def workload(batch: int, length: int) -> Run:
    path = os.environ.get("SHAPEWISE_MINILM_ONNX") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    tokens = np.arange(batch * length).reshape(batch, length) * 181 % 30522
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return lambda: session.run(None, inputs)
