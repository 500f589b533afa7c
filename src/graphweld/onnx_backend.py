"""graphweld behind the `onnx.backend` interface. The module itself can be given to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from graphweld.errors import GraphweldError
from graphweld.runtime.compiler import compile
from graphweld.runtime.session import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner hands these to `prepare` too.
_TEST_SETTINGS = ("rtol", "atol")


class PreparedModel(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._outputs = namedtupledict("Outputs", [port.name for port in session.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a dict, a list in the graph's order, or one array. The outputs can be indexed by position or name."""
        results = self.session.run(inputs if isinstance(inputs, Mapping) else self._by_name(inputs))
        return self._outputs(*(results[port.name] for port in self.session.outputs))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        ports = self.session.inputs
        if len(given) != len(ports):
            ports = [port for port in ports if not port.optional]
        if len(given) != len(ports):
            raise GraphweldError(f"{len(given)} inputs were given for {', '.join(repr(port.name) for port in ports)}")
        return {port.name: value for port, value in zip(ports, given, strict=True)}


class GraphweldBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Compile the model. Other keywords go to `graphweld.compile`."""
        if not cls.supports_device(device):
            raise GraphweldError(f"the device is {device!r}, but graphweld runs on 'CPU' only")
        settings = {name: value for name, value in kwargs.items() if name not in _TEST_SETTINGS}
        return PreparedModel(compile(model, **settings))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors, by the newest operator set unless `opset_version` names another."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise GraphweldError(f"{len(inputs)} inputs were given for a {node.op_type} that has {len(names)}")
            inputs = dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        versions = {"": onnx.defs.onnx_opset_version(), node.domain: kwargs.pop("opset_version", newest)}
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        model = helper.make_model(helper.make_graph([node], node.op_type, ports, outputs), opset_imports=imports)
        return cls.run_model(model, feeds, device, **kwargs)


is_compatible = GraphweldBackend.is_compatible
prepare = GraphweldBackend.prepare
run_model = GraphweldBackend.run_model
run_node = GraphweldBackend.run_node
supports_device = GraphweldBackend.supports_device
