"""Spells the elementwise primitives and conversions at any width. Each is total: no lane can trap."""

from __future__ import annotations

from treadle._core.cpu.emit.code import Code
from treadle._core.cpu.emit.spelling import ZERO, literal, llvm_type, shaped
from treadle._core.cpu.instructions import FLOAT_INSTRUCTIONS, FLOAT_INTRINSICS
from treadle._core.ir import BF16, BOOL, F16, F32, F64, I32, I64, PRIMITIVES, U8, U32, U64, ScalarType
from treadle._core.ir.scalars import Number

_INTEGER_INSTRUCTIONS = frozenset(("add", "sub", "mul", "and", "or", "xor"))


class Arithmetic:
    def __init__(self, code: Code, width: int) -> None:
        self.code = code
        self.width = width

    def const(self, type: ScalarType, number: Number) -> str:
        return literal(type, number, self.width)

    def instruction(self, name: str, type: ScalarType, *operands: str) -> str:
        if type is BOOL and self.width > 1 and name in ("and", "or", "xor"):
            return self.code.masks.combine(name, self.width, *operands)
        result = self.code.pure(f"{name} {llvm_type(type, self.width)} {', '.join(operands)}")
        return self.code.masks.compared(result, type.bits) if "cmp" in name else result

    def select(self, condition: str, type: ScalarType, yes: str, no: str) -> str:
        if type is BOOL and self.width > 1:
            return self.code.masks.select(self.width, condition, yes, no)
        spelled = llvm_type(type, self.width)
        return self.code.pure(f"select {llvm_type(BOOL, self.width)} {condition}, {spelled} {yes}, {spelled} {no}")

    def op(self, name: str, type: ScalarType, *args: str, last: Number = None) -> str:
        """`last` is the last operand, if that is a constant."""
        if type is F16 or type is BF16:
            result = self.op(name, F32, *(self.cast(arg, type, F32) for arg in args))
            return result if PRIMITIVES[name].result else self.cast(result, F32, type)
        return self._float(name, type, args, last) if type.is_float else self._integer(name, type, args, last)

    def _float(self, name: str, type: ScalarType, args: tuple[str, ...], last: Number) -> str:
        if name in FLOAT_INSTRUCTIONS:
            return self.instruction(FLOAT_INSTRUCTIONS[name], type, *args)
        # `llvm.fmuladd` rounds the product of two constants if it is optimised, and so would differ from a draft.
        if name == "fma" and self.code.target.architecture == "x86_64" and not self.code.target.has("fma"):
            return self.instruction("fadd", type, self.instruction("fmul", type, *args[:2]), args[2])
        if name in FLOAT_INTRINSICS:
            return self.code.intrinsic(FLOAT_INTRINSICS[name], llvm_type(type, self.width), *args)
        a, b = args
        result = self.select(self.instruction({"min": "fcmp olt", "max": "fcmp ogt"}[name], type, a, b), type, a, b)
        if last is not None and last == last:
            return result
        result = self.code.intrinsic("arithmetic.fence", llvm_type(type, self.width), result)  # or LLVM would branch
        return self.select(self.instruction("fcmp uno", type, b, b), type, a, result)

    def _integer(self, name: str, type: ScalarType, args: tuple[str, ...], last: Number) -> str:
        if name in _INTEGER_INSTRUCTIONS:
            return self.instruction(name, type, *args)
        sign, spelled = "s" if type.signed else "u", llvm_type(type, self.width)
        match name:
            case "eq" | "ne" | "lt" | "le":
                return self.instruction(f"icmp {sign * (name[0] == 'l')}{name}", type, *args)
            case "neg":
                return self.instruction("sub", type, ZERO, *args)
            case "not":
                return self.instruction("xor", type, *args, self.const(type, -1))
            case "abs":
                return self.code.intrinsic("abs", spelled, *args, flag=True) if type.signed else args[0]
            case "min" | "max":
                return self.code.intrinsic(sign + name, spelled, *args)
            case "popcount":
                return self.code.intrinsic("ctpop", spelled, *args)
            case "clz":
                return self.code.intrinsic("ctlz", spelled, *args, flag=True)
            case "shl" | "shr":
                return self._shift(name, type, *args)
            case "div" | "rem" | "floordiv":
                return self._divide(name, type, args[0], args[1], last)
        raise NotImplementedError(f"the CPU back end has no rule for '{name}' on {type}")

    def _shift(self, name: str, type: ScalarType, value: str, count: str) -> str:
        wide = type if type.bits >= 32 else I32
        count = self.instruction("and", wide, self.cast(count, type, wide), self.const(wide, wide.bits - 1))
        spelling = "shl" if name == "shl" else "ashr" if type.signed else "lshr"
        return self.cast(self.instruction(spelling, wide, self.cast(value, type, wide), count), wide, type)

    def _divide(self, name: str, type: ScalarType, a: str, b: str, divisor: Number) -> str:
        op, spelling = self.op, "sdiv" if type.signed else "udiv"
        if name == "floordiv" and divisor is not None and divisor > 0 and divisor.bit_count() == 1:
            return op("shr", type, a, self.const(type, divisor.bit_length() - 1))
        if divisor not in (None, 0, -1):
            if name == "rem":
                return self.instruction("srem" if type.signed else "urem", type, a, b)
            quotient = self.instruction(spelling, type, a, b)
        else:
            by_zero = op("eq", type, b, ZERO)
            a = self.select(by_zero, type, ZERO, a)
            safe, dividend = self.select(by_zero, type, self.const(type, 1), b), a
            if type.signed:  # the most negative number over -1 would trap
                negates = op("eq", type, b, self.const(type, -1))
                safe = self.select(negates, type, self.const(type, 1), safe)
                dividend = self.select(negates, type, op("neg", type, a), a)
            if self.width > 1 and type.bits <= 32:  # there is no vector instruction, and float64 is exact enough
                exact = op("div", F64, self.cast(dividend, type, F64), self.cast(safe, type, F64))
                quotient = self.cast(exact, F64, type)
            else:
                quotient = self.instruction(spelling, type, dividend, safe)
        if name == "div" or (name == "floordiv" and not type.signed):
            return quotient
        remainder = op("sub", type, a, op("mul", type, quotient, b))
        if name == "rem":
            return remainder
        signs_differ = op("lt", type, op("xor", type, remainder, b), ZERO)
        rounded_up = op("and", BOOL, signs_differ, op("ne", type, remainder, ZERO))
        return op("sub", type, quotient, self.cast(rounded_up, BOOL, type))

    def _convert(self, instruction: str, value: str, source: str, target: str) -> str:
        return self.code.pure(f"{instruction} {shaped(source, self.width)} {value} to {shaped(target, self.width)}")

    def bitcast(self, value: str, source: ScalarType, target: ScalarType) -> str:
        old, new = llvm_type(source), llvm_type(target)
        return value if old == new else self._convert("bitcast", value, old, new)

    def cast(self, value: str, source: ScalarType, target: ScalarType) -> str:
        if source is target:
            return value
        if source is F16 or source is BF16:
            return self.cast(self._widen_half(value, source), F32, target)
        if target is F16 or target is BF16:
            return self._narrow_half(self.cast(value, source, F32), target)
        old, new = llvm_type(source), llvm_type(target)
        if source.is_float and target.is_float:
            return self._convert("fpext" if target is F64 else "fptrunc", value, old, new)
        if target.is_float:
            return self._convert("sitofp" if source.signed else "uitofp", value, old, new)
        if source.is_float:
            # Through a wider signed type, so that a small negative number wraps as it does in C on most machines.
            through = I64 if target is U32 else I32 if target.bits < 32 else target
            whole = self._convert("fptoui" if through is U64 else "fptosi", value, old, llvm_type(through))
            return self.cast(self.instruction("freeze", through, whole), through, target)
        if old == new:
            return value
        return self._convert(
            "trunc" if target.bits < source.bits else "sext" if source.signed else "zext", value, old, new
        )

    def _widen_half(self, bits: str, type: ScalarType) -> str:
        if type is F16:
            return self._convert("fpext", self._convert("bitcast", bits, "i16", "half"), "half", "float")
        shifted = self.op("shl", U32, self._convert("zext", bits, "i16", "i32"), self.const(U32, 16))
        return self.bitcast(shifted, U32, F32)

    def _narrow_half(self, value: str, type: ScalarType) -> str:
        if type is F16:
            return self._convert("bitcast", self._convert("fptrunc", value, "float", "half"), "half", "i16")
        op, bits, sixteen = self.op, self.bitcast(value, F32, U32), self.const(U32, 16)
        odd = op("and", U32, op("shr", U32, bits, sixteen), self.const(U32, 1))
        rounded = op("shr", U32, op("add", U32, op("add", U32, bits, self.const(U32, 0x7FFF)), odd), sixteen)
        result = self.select(op("ne", F32, value, value), U32, self.const(U32, 0x7FC0), rounded)
        return self._convert("trunc", result, "i32", "i16")

    def to_memory(self, type: ScalarType, value: str) -> str:
        return self._convert("zext", value, "i1", "i8") if type is BOOL else value

    def from_memory(self, type: ScalarType, value: str) -> str:
        return self.instruction("icmp ne", U8, value, ZERO) if type is BOOL else value

    def reduce(self, name: str, type: ScalarType, vector: str) -> str:
        """Combine all lanes into a scalar."""
        width, element = self.width, llvm_type(type)
        while width > 1:
            half = width // 2
            if half == 1:
                halves = [self.code.pure(f"extractelement <2 x {element}> {vector}, i32 {k}") for k in (0, 1)]
            else:
                halves = [self.code.shuffle(element, width, vector, "poison", range(k, k + half)) for k in (0, half)]
            vector, width = Arithmetic(self.code, half).op(name, type, *halves), half
        return vector
