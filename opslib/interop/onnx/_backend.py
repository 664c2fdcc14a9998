"""The classes of ONNX's backend interface."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from opslib import cpu
from opslib._core.arguments import refusal
from opslib._errors import ConfigError, ModelError, PackError, listing
from .._model import Model, require_backend
from .._open import OpenModel
from .._source import reading
from ._reader import OnnxSource


class Prepared(base.BackendRep):
    """Binds the model anew when input shapes change, or inputs that must be constants do."""

    def __init__(self, model: Model, backend: Any) -> None:
        # ONNX's interface does not require inputs to agree on the sizes that share a name.
        ports = [
            port._replace(
                shape=port.shape and tuple(x if isinstance(x, int) else "?" for x in port.shape)
            )
            for port in model._source.inputs
        ]
        self._model = model
        self._open = OpenModel(
            ports, model.outputs, partial(model._bound, backend, {}), model._states
        )

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        results = self._open(*self._by_name(inputs).values())
        return base.namedtupledict("Outputs", self._model.outputs)(*results)

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        names = self._model.inputs
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(names, listed, strict=True)) if len(listed) == len(names) else {}
        if set(inputs) != set(names):
            raise PackError(f"the model takes {len(names)} inputs: {listing(names)}")
        return {name: np.asarray(inputs[name]) for name in names}


class Backend(base.Backend):
    """Runs on ``cpu``, or on the opslib backend that is passed as ``backend=``."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except (ConfigError, ModelError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        if not cls.supports_device(device):
            raise ConfigError(f"device must be 'CPU', got {device!r}; backend=cl selects OpenCL")
        if not isinstance(model, onnx.ModelProto):
            raise refusal("prepare", "model", "a ModelProto (onnx.load reads one)", type(model))
        require_backend("prepare", backend := options.get("backend", cpu))
        with reading(name := model.graph.name or "model"):
            return Prepared(Model(OnnxSource(model), name), backend)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, ports, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        return cls.prepare(model, device, **options).run(arrays)
