"""The LLVM functions of a kernel. Each takes the worker, the thread, the mask if there is one, and scalars. It gives
whether to go on, and its scalar results."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.cpu.emit.frame import Frame, Module
from treadle._core.cpu.emit.spelling import ZERO, Typed
from treadle._core.ir import BOOL, Function, Value

# Without these, LLVM splits 512-bit vectors on some processors.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Compiled(NamedTuple):
    name: str
    result_type: str
    results: tuple[str, ...]  # their types, as the caller wants them
    is_masked: bool


def new_frame(module: Module, function: Function, storage: dict[Value, Value] | None = None) -> Frame:
    """Its parameters are called %mask and %p0, %p1, ..."""
    f = Frame(module, function, storage)
    f.thread = ("%thread", "0", "%step")
    return f


def finish(f: Frame, header: str, returned: str, aborted: str) -> None:
    f.code.store("i64", f.code.load("i64", f.budget), f.worker_field("budget"))
    f.code.do(f"ret {returned}")
    f.code.start(f.abort)
    f.code.do(f"ret {aborted}")
    f.module.definitions.append(f.code.text(f"{header} {_ATTRIBUTES}"))


def _passed_type(f: Frame, type: str) -> str:
    """AVX-512 masks travel as integers. Without optimisation, LLVM aborts on one that passes between functions."""
    is_mask = type.endswith(" x i1>") and f.module.target.has("avx512f")
    return "i" + type[1:].split()[0] if is_mask else type


def _passed(f: Frame, type: str, value: str) -> Typed:
    passed = _passed_type(f, type)
    return passed, value if passed == type else f.code.emit(f"bitcast {type} {value} to {passed}")


def _parameter(f: Frame, type: str, name: str) -> str:
    passed = _passed_type(f, type)
    if passed != type:
        f.code.prologue.append(f"{name} = bitcast {passed} {name}.bits to {type}")
    return f"{type} {name}" if passed == type else f"{passed} {name}.bits"


def _received(f: Frame, type: str, value: str) -> str:
    passed = _passed_type(f, type)
    return value if passed == type else f.code.emit(f"bitcast {passed} {value} to {type}")


def define(f: Frame, name: str, types: Sequence[str], results: Sequence[Typed], is_rare: bool = False) -> Compiled:
    members = [("i1", "true"), *(_passed(f, *result) for result in results)]
    type, packed = "{" + ", ".join(member for member, _ in members) + "}", "poison"
    for k, (member, value) in enumerate(members):
        packed = f.code.emit(f"insertvalue {type} {packed}, {member} {value}, {k}")
    own = [*[(f"<{f.width} x i1>", "%mask")] * (f.mask is not None), *((t, f"%p{k}") for k, t in enumerate(types))]
    parameters = ["ptr %worker", "i64 %thread", "i64 %step", *(_parameter(f, *each) for each in own)]
    spelled = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name)
    symbol = f'@"{spelled}.{len(f.module.definitions)}"'
    header = f"define internal fastcc {type} {symbol}({', '.join(parameters)}) noinline" + " cold" * is_rare
    finish(f, header, f"{type} {packed}", f"{type} {ZERO}")
    return Compiled(symbol, type, tuple(each for each, _ in results), f.mask is not None)


def invoke(f: Frame, callee: Compiled, args: Sequence[Typed]) -> list[str]:
    code, budget, type = f.code, f.worker_field("budget"), callee.result_type
    code.store("i64", code.load("i64", f.budget), budget)
    mask = [(f"<{f.width} x i1>", f.mask or f.wide.const(BOOL, True))] * callee.is_masked
    listed = [("ptr", "%worker"), ("i64", f.first_thread()), ("i64", f.thread[2])]
    listed += [_passed(f, *each) for each in (*mask, *args)]
    packed = code.emit(f"call fastcc {type} {callee.name}({', '.join(map(' '.join, listed))})")
    code.store("i64", code.load("i64", budget), f.budget)
    go_on, *results = (code.emit(f"extractvalue {type} {packed}, {k}") for k in range(len(callee.results) + 1))
    if f.bailout is not None:  # a callee that gives up while the budget lasts has bailed out
        has_budget = code.emit(f"icmp sge i64 {code.load('i64', f.budget)}, 0")
        code.continue_if(f.scalar.op("or", BOOL, go_on, has_budget), f.abort, likely=True)
    code.continue_if(go_on, f.bailout or f.abort, likely=True)
    return [_received(f, *each) for each in zip(callee.results, results, strict=True)]
