# The public API. lazy_loader reads this file too.

from .arguments import Arguments as Arguments
from .arguments import Floats as Floats
from .arguments import Function as Function
from .arguments import Input as Input
from .arguments import Integer as Integer
from .arguments import Output as Output
from .arguments import Real as Real
from .arguments import Shared as Shared
from .arguments import Table as Table
from .kernel import Declined as Declined
from .kernel import Kernel as Kernel
from .kernel import Planner as Planner
from .language import F32 as F32
from .language import F64 as F64
from .language import I8 as I8
from .language import I16 as I16
from .language import I32 as I32
from .language import I64 as I64
from .language import Code as Code
from .language import Pointer as Pointer
from .language import Term as Term
from .language.maths import erf as erf
from .language.maths import exp as exp
from .language.maths import log as log
from .language.maths import sigmoid as sigmoid
from .language.maths import tanh as tanh
from .native import NativeKernel as NativeKernel
from .nodes import Node as Node
from .nodes import Value as Value
from .store import Store as Store
from .tensors import Tensor as Tensor

SWITCHES: tuple[str, ...]
