"""Python source to typed IR. `terms.py` says what expressions stand for, and `bodies.py` is where lowering starts."""

from treadle.frontend import registry
from treadle.frontend.arrays import ArrayTerm, IndexedArrayTerm
from treadle.frontend.bodies import lower_kernel
from treadle.frontend.calls import build, call, instantiate
from treadle.frontend.composites import (
    CompositeTerm,
    compose,
    fold,
    map_components,
    repeat,
    sum_over,
    tabulate,
)
from treadle.frontend.context import builder, current
from treadle.frontend.conversions import (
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
from treadle.frontend.definition import Definition
from treadle.frontend.functions import Constant, Function, Overload, declare_function, method
from treadle.frontend.host import result_type
from treadle.frontend.memory import Memory
from treadle.frontend.operators import operate
from treadle.frontend.source import exec_source
from treadle.frontend.structs import StructTerm
from treadle.frontend.terms import IR_TYPES, USER_TYPES, Place, ScalarTerm, Term
