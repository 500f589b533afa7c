# The public API. lazy_loader reads this file too, and takes only relative imports.

from . import kernels as kernels
from . import rules as rules
from .autodiff import grad as grad
from .drop_in.binding import IOBinding as IOBinding
from .drop_in.options import ExecutionMode as ExecutionMode
from .drop_in.options import GraphOptimizationLevel as GraphOptimizationLevel
from .drop_in.options import RunOptions as RunOptions
from .drop_in.options import SessionOptions as SessionOptions
from .drop_in.options import disable_telemetry_events as disable_telemetry_events
from .drop_in.options import get_available_providers as get_available_providers
from .drop_in.options import get_device as get_device
from .drop_in.options import set_default_logger_severity as set_default_logger_severity
from .drop_in.patching import patch_onnxruntime as patch_onnxruntime
from .drop_in.session import InferenceSession as InferenceSession
from .drop_in.values import OrtValue as OrtValue
from .errors import GraphweldError as GraphweldError
from .errors import GraphweldWarning as GraphweldWarning
from .formats import load as load
from .formats import save as save
from .generation.language_model import LanguageModel as LanguageModel
from .generation.language_model import generate as generate
from .graph.queries import constant_of as constant_of
from .kernels.native import NativeKernel as NativeKernel
from .operators.custom import define as define
from .operators.record import Operator as Operator
from .partitioner import AdjustProperty as AdjustProperty
from .partitioner import ByOpName as ByOpName
from .partitioner import Chain as Chain
from .partitioner import Grow as Grow
from .partitioner import Operand as Operand
from .partitioner import Property as Property
from .partitioner import Selector as Selector
from .partitioner import Step as Step
from .partitioner import Subgraph as Subgraph
from .partitioner import register as register
from .quantization.quantizer import quantize as quantize
from .runtime.compiler import compile as compile
from .runtime.compiler import partition as partition
from .runtime.session import Session as Session

__version__: str
from . import testing as testing
from .runtime.streams.stream import Stream as Stream
