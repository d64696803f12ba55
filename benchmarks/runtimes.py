"""Runs a PyTorch model under ONNX Runtime and OpenVINO, in fp32 and on PyTorch's thread count."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Both runtimes report their use over the network, unless these are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

import onnxruntime
import openvino

Runner = Callable[[], Tensor]


def export(model: Any, inputs: dict[str, Tensor], path: Path) -> None:
    """With fixed sizes, which lets both runtimes plan their memory and choose their kernels."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists torchvision's missing ops
    torch.onnx.export(model, (), path, kwargs=inputs, input_names=list(inputs), verbose=False)


def with_onnx_runtime(path: Path, inputs: dict[str, Tensor]) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    arrays = {name: x.numpy() for name, x in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def with_openvino(path: Path, inputs: dict[str, Tensor]) -> Runner:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bf16, where the CPU has that
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays = {name: x.numpy() for name, x in inputs.items()}
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])
