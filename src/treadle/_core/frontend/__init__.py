"""Python source to typed IR. `terms.py` says what expressions stand for, and `bodies.py` is where lowering starts."""

from treadle._core.frontend import registry
from treadle._core.frontend.arrays import ArrayTerm, IndexedArrayTerm
from treadle._core.frontend.bodies import lower_kernel
from treadle._core.frontend.calls import build, call, instantiate
from treadle._core.frontend.composites import (
    CompositeTerm,
    compose,
    fold,
    map_components,
    repeat,
    sum_over,
    tabulate,
)
from treadle._core.frontend.context import builder, current
from treadle._core.frontend.conversions import (
    as_term,
    assemble,
    coerce,
    constant_of,
    describe,
    index_value,
    known,
    part_types,
    parts_of,
    primitive,
    rebuilt,
    register_kind,
    require_same_type,
    select,
    truth,
    type_of_value,
    zero,
)
from treadle._core.frontend.definition import UNDEFINED, Definition
from treadle._core.frontend.functions import Constant, Function, Overload, declare_function, method
from treadle._core.frontend.memory import Memory
from treadle._core.frontend.operators import operate
from treadle._core.frontend.source import exec_source
from treadle._core.frontend.structs import StructTerm
from treadle._core.frontend.terms import IR_TYPES, USER_TYPES, Place, ScalarTerm, Term
