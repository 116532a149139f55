"""The same layers in ONNX Runtime and in OpenVINO, which pack weights when they load a model.

Both read and write the caller's tensors in place. Their threads spin when idle, as by default.
"""

import numpy as np
import onnxruntime
import openvino
import openvino.opset13 as ops
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.linear.weights import GROUP, Kind, Weights


def onnx_runtime(kind: Kind, weights: Weights, x: torch.Tensor, out: torch.Tensor) -> dict:
    n, k = weights.codes.shape
    if kind.bits == 32:
        op, constants, settings = "MatMul", [weights.codes.T], {}
    elif kind.bits == 8:
        op, constants = "DynamicQuantizeMatMul", [weights.codes.T, weights.scales[:, 0]]
        settings = {"domain": "com.microsoft"}
    else:
        op, constants = "MatMulNBits", [weights.nibbles(8).view(n, k // GROUP, -1), weights.scales]
        settings = {"domain": "com.microsoft", "K": k, "N": n, "bits": 4, "block_size": GROUP}
        settings["accuracy_level"] = 4 if kind.integer_products else 1
    named = [numpy_helper.from_array(t.numpy(), f"w{i}") for i, t in enumerate(constants)]
    node = helper.make_node(op, ["x", *(t.name for t in named)], ["y"], **settings)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, t.shape)]
        for name, t in (("x", x), ("y", out))
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "linear", *ends, named)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.data_ptr())
    return {"ONNX Runtime": lambda: session.run_with_iobinding(binding)}


def _decompressed(kind: Kind, weights: Weights):
    """The subgraph that OpenVINO takes for compressed weights, and fuses into the product."""
    n, k = weights.codes.shape
    if kind.bits == 32:
        return ops.constant(weights.codes.numpy())
    if kind.bits == 8:
        codes, zero, scales = (
            ops.constant((weights.codes.view(torch.uint8) ^ 128).numpy()),
            128,
            weights.scales,
        )
    else:
        held = openvino.Tensor(openvino.Type.u4, [n, k // GROUP, GROUP])
        held.data[:] = weights.nibbles(8).flatten().numpy()
        codes, zero, scales = openvino.op.Constant(held), 8, weights.scales[..., None]
    zero_point = ops.constant(np.full([1] * scales.dim(), zero, np.uint8))
    centred = ops.subtract(ops.convert(codes, "f32"), ops.convert(zero_point, "f32"))
    scaled = ops.multiply(centred, ops.constant(scales.numpy()))
    return ops.reshape(scaled, [n, k], special_zero=False) if kind.bits == 4 else scaled


def open_vino(kind: Kind, weights: Weights, x: torch.Tensor, out: torch.Tensor) -> dict:
    """It has several ways to get integer products, and each is a contender."""

    def compiled(prepared, w, group: int):
        source = ops.parameter(list(x.shape), np.float32)
        model = openvino.Model([ops.matmul(prepared(source), w, False, True)], [source])
        settings = {
            # Unless told otherwise, it multiplies in BF16 and quantises the activations.
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
        }
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        request.set_input_tensor(openvino.Tensor(x.numpy(), shared_memory=True))
        request.set_output_tensor(openvino.Tensor(out.numpy(), shared_memory=True))
        return lambda: request.infer(share_outputs=True)

    def calibrated(source):
        """The range of the activations is known beforehand, which spares a pass over them."""
        bounds = [np.float32(x.min()), np.float32(x.max())]
        return ops.fake_quantize(source, *bounds, *bounds, 256)

    group = GROUP * kind.integer_products
    found = {"OpenVINO": compiled(lambda source: source, _decompressed(kind, weights), group)}
    if kind.bits == 8:
        codes = ops.convert(ops.constant(weights.codes.numpy()), "f32")
        w = ops.multiply(codes, ops.constant(weights.scales.numpy()))
        found["OpenVINO, calibrated"] = compiled(calibrated, w, 0)
    return found
