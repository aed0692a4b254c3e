"""Writes the body of one IR function as CUDA C++ statements."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from treadle._core.cuda import spellings
from treadle._core.cuda.atomic_strategy import Aggregated
from treadle._core.cuda.coarsening import ROLLED
from treadle._core.cuda.ordering import OTHER_SLOTS, TOO_MANY_RECORDS, Ordering
from treadle._core.cuda.snippets import AFTER_SNIPPET
from treadle._core.cuda.specialise import is_never_negative
from treadle._core.cuda.spellings import literal, type_name
from treadle._core.cuda.tiles.nodes import Matrices, Trips, in_registers
from treadle._core.cuda.wide import Wide
from treadle._core.ir import (
    F32,
    I32,
    AccessOperands,
    BufferType,
    Check,
    Function,
    Location,
    Node,
    Region,
    ScalarType,
    Value,
)
from treadle._core.ir.blocks import reachable_nodes, reduction_identity, uses_blocks
from treadle._core.ir.faults import bounds_check
from treadle._core.ir.grid import is_grid_sync, syncs_grid
from treadle._core.passes.buffers import assign_storage

_INDENT = "    "


class KernelCode:
    """What the functions of one kernel share as they are written."""

    def __init__(
        self, options: Mapping[str, Any], offsets: Mapping[Node, int], ordering: Ordering | None = None
    ) -> None:
        self.ordering = ordering
        self.counts_first = bool(ordering and ordering.counters)
        # The pass that counts stores nothing, so it may load an index that has not been written yet.
        self.check_bounds = options["check_bounds"] or self.counts_first
        self.line_directives = options["line_directives"] and (options["lineinfo"] or options["mode"] == "debug")
        self.offsets = offsets  # of the tiles in shared memory
        self.needs: set[str] = set()  # the optional files of prelude/ that have been used, and "shared_memory"
        self.width = options["block_dim"]
        self.small_strides: set[Value] = set()  # of arrays in which offsets fit 32 bits
        self.thread_loop: Sequence[str] = ()
        self.definitions: list[str] = []  # each before its first use
        self.sites: dict[tuple[Check, Location | None], int] = {}
        self.thread_parameters = {"thread": "const Thread&"}
        if ordering:
            self.thread_parameters["recorder"] = f"{ordering.recorder_type}&"
        self._callees: dict[Function, tuple[str, list[str]]] = {}
        self._tables: dict[tuple[ScalarType, str], str] = {}

    def table(self, type: ScalarType, numbers: Sequence[Any]) -> str:
        key = (type, ", ".join(literal(type, type.convert(number)) for number in numbers))
        if key not in self._tables:
            self._tables[key] = name = f"table{len(self._tables)}"
            self.definitions.append(f"__device__ const {type_name(type)} {name}[] = {{{key[1]}}};")
        return self._tables[key]

    def callee(self, function: Function) -> tuple[str, list[str]]:
        """The name of a function that is called, and the kernel's variables that it takes first."""
        if function not in self._callees:
            body = function.body
            emitter = BodyEmitter(self, function, {param: f"in{k}" for k, param in enumerate(body.params)}, 1)
            results = emitter.emit()
            for position, result in enumerate(results):
                emitter.line(f"out{position} = {result};")
            text = "\n".join(emitter.lines)
            context = (self.thread_parameters if emitter.reads_thread else {}) | self.block_parameters(function)
            parameters = [f"{type} {name}" for name, type in context.items()]
            parameters += [each for k, value in enumerate(body.params) for each in _variables(value, f"in{k}").values()]
            parameters += [f"{type_name(value.type)}& out{k}" for k, value in enumerate(body.yields)]
            name = f"{spellings.identifier(function.name)}_{len(self._callees)}"
            words = "__device__" + " __noinline__" * (function.inline is False)
            self.definitions.append(f"{words} void {name}({', '.join(parameters)}) {{\n{text}\n}}")
            self._callees[function] = name, list(context)
        return self._callees[function]

    def block_parameters(self, function: Function) -> dict[str, str]:
        """The variables of the block that a function may name, with their types."""
        operations = {node.op for node in reachable_nodes(function)}
        wanted = {
            ("block", "int64"): "block" in operations,
            ("shared_memory", "char*"): "shared_memory" in self.needs and uses_blocks(function),
            ("barrier", "GridBarrier*"): syncs_grid(function),
        }
        return dict(parameter for parameter, is_wanted in wanted.items() if is_wanted)


def _variables(value: Value, name: str) -> dict[str, str]:
    """Those that pass a value to a function, each with its parameter. A tile in registers goes by reference."""
    if not in_registers(value):
        return {name: f"{type_name(value.type)} {name}"}
    assert value.node is not None
    slots, components = value.node.attr.layout.slot_count, value.node.attr.components
    return {f"{name}_{at}": f"{type_name(type)} (&{name}_{at})[{slots}]" for at, type in components.items()}


class BodyEmitter:
    """Each primitive that is not in `spellings` has a method here, named `emit_` and the primitive."""

    def __init__(self, code: KernelCode, function: Function, parameters: dict[Value, str], depth: int) -> None:
        self.code = code
        self.function = function
        self.names = dict(parameters)
        self.lines: list[str] = []
        self.depth = depth
        self.numbers = itertools.count()
        self.location: Location | None = None
        self.loops: list[Node] = []
        self.reads_thread = False
        if _has_halves(function):
            code.needs.add("half")

    def emit(self) -> list[str]:
        """Fill `lines`, and give the expressions of the function's results."""
        self.declare_buffers()
        self.region(self.function.body)
        return self.read(self.function.body.yields)

    # Text

    def line(self, text: str) -> None:
        if self.code.line_directives and self.location is not None:
            self.lines.append(f"#line {self.location.line} {spellings.string_literal(self.location.file)}")
        self.lines.append(_INDENT * self.depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.lines.append(_INDENT * self.depth + "}")

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The `else` of the block that has just been closed."""
        self.lines[-1] += " else {"
        self.depth += 1
        yield
        self.depth -= 1
        self.lines.append(_INDENT * self.depth + "}")

    def move_to(self, location: Location | None) -> None:
        if location is not None and location != self.location:
            self.location = location
            # A backslash at the end would take the next line into the comment.
            text = " ".join(location.text.split()).rstrip("\\ ")
            self.lines.append(f"{_INDENT * self.depth}// {os.path.basename(location.file)}:{location.line}: {text}")

    # Values

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self.numbers)}"

    def name(self, value: Value) -> str:
        if value in self.names:
            return self.names[value]
        return (
            f"{type_name(value.type)}{{}}" if isinstance(value.type, BufferType) else literal(value.type, value.const)
        )

    def read(self, values: Sequence[Value]) -> list[str]:
        return [self.name(value) for value in values]

    def define(self, value: Value, expression: str) -> None:
        self.names[value] = self.fresh()
        self.line(f"{type_name(value.type)} {self.names[value]} = {expression};")

    def declare(self, values: Sequence[Value]) -> None:
        for value in values:
            if not isinstance(value.type, BufferType):
                self.define(value, "{}")

    def declare_buffers(self) -> None:
        given, arrays = dict(self.names), {}
        for value, storage in assign_storage(self.function).items():
            if storage not in arrays:
                arrays[storage] = self.fresh("buffer")
                self.line(f"{type_name(value.type)} {arrays[storage]};")
            self.names[value] = arrays[storage]
            if value in given:
                self.line(f"{arrays[storage]} = {given[value]};")

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once: a source may be one of the targets."""
        moves = [
            (self.name(to), self.name(v), v.type) for to, v in zip(targets, sources, strict=True) if not v.undefined
        ]
        moves = [move for move in moves if move[0] != move[1]]
        overwritten, statements = set(), []
        for target, source, type in moves:
            if source in overwritten:
                source, original = self.fresh("before"), source
                self.line(f"{type_name(type)} {source} = {original};")
            overwritten.add(target)
            statements.append(f"{target} = {source};")
        for statement in statements:
            self.line(statement)

    def region(self, region: Region) -> None:
        for node in region.nodes:
            self.move_to(node.location)
            if node.op in spellings.ELEMENTWISE:
                self.define(node.results[0], spellings.elementwise(node.op, node.args[0].type, self.read(node.args)))
            elif node.op in spellings.EXPRESSIONS:
                self.reads_thread |= node.op in spellings.OF_THE_THREAD
                template, type = spellings.EXPRESSIONS[node.op], type_name(node.results[0].type)
                self.define(node.results[0], template.format(*self.read(node.args), type=type, attr=node.attr))
            else:
                getattr(self, f"emit_{node.op}")(node)

    def emit_cast(self, node: Node) -> None:
        self.define(node.results[0], spellings.cast(node.args[0].type, node.results[0].type, self.name(node.args[0])))

    def emit_lookup(self, node: Node) -> None:
        type, index, last = node.results[0].type, self.name(node.args[0]), len(node.attr) - 1
        stored = F32 if type in spellings.HALVES else type
        entry = f"{self.code.table(stored, node.attr)}[{index} < 1 ? 0 : {index} > {last} ? {last} : {index}]"
        self.define(node.results[0], spellings.cast(stored, type, entry))

    def emit_buffer_new(self, node: Node) -> None:
        (buffer,), (fill,) = node.results, node.args
        if not fill.undefined:
            self.line(f"for (int k = 0; k < {buffer.type.length}; ++k) {self.name(buffer)}.at[k] = {self.name(fill)};")

    def emit_buffer_insert(self, node: Node) -> None:
        self.assign(node.results, node.args[:1])
        self.line("{}.at[{}] = {};".format(*self.read([*node.results, *node.args[1:]])))

    # Memory

    @contextmanager
    def scalars(self, node: Node) -> Iterator[list[str]]:
        """The scalars that an access reaches. What is written inside is skipped, and reported, for a bad index."""
        access, operands = node.attr, AccessOperands.of(node)
        array = operands.array
        if in_registers(array.data):
            offsets = (operands.offset.const + k * access.type.size for k in range(access.count))
            yield [f"{self.name(array.data)}_{offset}[{self.name(operands.indices[0])}]" for offset in offsets]
            return
        indices, extents = self.read(operands.indices), self.read(array.shape)
        if access.checked and self.code.check_bounds and indices:
            with self.block(f"if ({' && '.join(map('in_bounds({}, {})'.format, indices, extents))})"):
                yield self.element(node, operands)
            with self.otherwise():
                self.line(self.report(bounds_check(access), indices + extents))
        else:
            yield self.element(node, operands)

    def element(self, node: Node, operands: AccessOperands) -> list[str]:
        access, strides, steps = node.attr, operands.array.strides, []
        unknown = {stride for stride in strides if stride.const is None}
        is_small = unknown and unknown <= self.code.small_strides and all(x.type is I32 for x in operands.indices)
        for index, extent, stride in zip(operands.indices, operands.array.shape, strides, strict=True):
            position = self.name(index)
            if access.checked and not is_never_negative(index):
                position = f"wrap({position}, {self.name(extent)})"
            step = f"int32({self.name(stride)})" if is_small else self.name(stride)
            steps += [f"{position} * {step}"] * (index.const != 0)
        terms = [self.name(operands.array.data), *([f"({' + '.join(steps)})"] if is_small and steps else steps)]
        terms += [self.name(operands.offset)] * (operands.offset.const != 0)
        if not access.count:
            return []
        pointer, type = self.fresh("at"), type_name(access.type)
        self.line(f"{type}* {pointer} = ({type}*)({' + '.join(terms)});")
        return [f"{pointer}[{k}]" for k in range(access.count)]

    def set_results(self, node: Node, expressions: Sequence[str]) -> None:
        for result, expression in zip(node.results, expressions, strict=True):
            if result in self.names:
                self.line(f"{self.names[result]} = {expression};")
            else:
                self.define(result, expression)

    def emit_load(self, node: Node) -> None:
        if node.attr.checked and self.code.check_bounds:
            self.declare(node.results)
        with self.scalars(node) as places:
            if self.may_meet_sums(node):
                places = [f"recorder.load<{_wide_name(node.attr.type)}>(&{place})" for place in places]
            elif isinstance(node.attr, Wide) and not in_registers(node.args[0]):
                self.line(f"const auto {(loaded := self.fresh('wide'))} = {self.wide('load', node)}(&{places[0]});")
                places = [f"{loaded}.at[{k}]" for k in range(len(places))]
            elif isinstance(node.attr, Matrices):
                self.line(f"uint32 {(loaded := self.fresh('words'))}[{len(places)}];")
                self.line(f"{self.instruction(node.attr.instruction)}({loaded}, &{places[0]});")
                places = [f"{loaded}[{k}]" for k in range(len(places))]
            self.set_results(node, places)

    def wide(self, verb: str, node: Node) -> str:
        self.code.needs.add("wide")
        return f"{verb}_wide<{type_name(node.attr.type)}, {node.attr.count}>"

    def emit_store(self, node: Node) -> None:
        with self.unless_counting(node), self.scalars(node) as places:
            values = self.read(AccessOperands.of(node).values)
            if isinstance(node.attr, Wide) and not (in_registers(node.args[0]) or self.may_meet_sums(node)):
                self.line(f"{self.wide('store', node)}(&{places[0]}, {{{{{', '.join(values)}}}}});")
                return
            for place, value in zip(places, values, strict=True):
                if self.may_meet_sums(node):
                    self.line(f"recorder.overwrite(&{place});")
                self.line(f"{place} = {value};")

    def emit_atomic(self, node: Node) -> None:
        access, values = node.attr, self.read(AccessOperands.of(node).values)
        operands = [values[k :: access.count] for k in range(access.count)]
        if (access.checked and self.code.check_bounds) or self.code.ordering:
            self.declare(node.results)
        with self.scalars(node) as places:
            pairs = list(zip(places, operands, strict=True))
            if self.code.ordering and node in self.code.ordering.in_arrays:
                for result, (place, operand) in zip(self.read(node.results), pairs, strict=True):
                    self.ordered_atomic(node, self.code.ordering, result, place, operand)
                return
            if not in_registers(node.args[0]):
                if not spellings.has_atomic_instruction(access.operation, access.type):
                    self.code.needs.add("atomics")
                if isinstance(access, Aggregated):
                    self.aggregated_atomic(access, places, values)
                    return
                self.set_results(node, [spellings.atomic(access.operation, access.type, f"&{p}", x) for p, x in pairs])
                return
            self.set_results(node, places)
            for place, operand in pairs:
                self.line(f"{place} = {spellings.updated(access.operation, access.type, place, operand)};")

    def aggregated_atomic(self, access: Aggregated, places: Sequence[str], values: Sequence[str]) -> None:
        self.code.needs.add("segments")
        segment, type = self.fresh("segment"), type_name(access.type)
        combined = spellings.elementwise(access.operation, access.type, ("a", "b"))
        self.line(f"const Segment {segment}(__activemask(), &{places[0]});")
        for place, value in zip(places, values, strict=True):
            total = self.fresh()
            self.line(f"{type} {total} = {segment}.reduce({value}, []({type} a, {type} b) {{ return {combined}; }});")
            update = spellings.atomic(access.operation, access.type, f"&{place}", [total])
            self.line(f"if ({segment}.is_first) {update};")

    def emit_local(self, node: Node) -> None:
        self.line(f"{type_name(node.attr.type)} {(memory := self.fresh('local'))}[{node.attr.count}];")
        self.define(node.results[0], f"(char*){memory}")

    def emit_texture(self, node: Node) -> None:
        """Always four channels: some compilers go wrong where one function has fetches of several widths."""
        texel, type = self.fresh("texel"), node.results[0].type.name.removesuffix("32") + "4"
        self.line(f"{type} {texel} = tex{len(node.args) - 2}DLod<{type}>({', '.join(self.read(node.args))});")
        self.set_results(node, [f"{texel}.{channel}" for channel in "xyzw"])

    # Deterministic atomics

    def may_meet_sums(self, node: Node) -> bool:
        """Whether the thread may have recorded a sum for this place. Any two arrays may be the same memory."""
        ordering = self.code.ordering
        meets = bool(
            ordering and node in ordering.in_arrays and any(x.attr.type is node.attr.type for x in ordering.sums)
        )
        self.reads_thread |= meets
        return meets

    @contextmanager
    def unless_counting(self, node: Node) -> Iterator[None]:
        ordering = self.code.ordering
        is_skipped = ordering and ordering.counters and (node.op == "print" or node in ordering.in_arrays)
        self.reads_thread |= bool(is_skipped)
        with self.block("if (!recorder.records.is_counting)") if is_skipped else nullcontext():
            yield

    def ordered_atomic(self, node: Node, ordering: Ordering, result: str, place: str, operands: Sequence[str]) -> None:
        access, self.reads_thread = node.attr, True
        at_once = spellings.atomic(access.operation, access.type, f"&{place}", operands)
        if node in ordering.counters:
            with self.block(f"if (!recorder.take(&{place}, {operands[0]}, {result}))"):
                full = self.report(TOO_MANY_RECORDS, ["recorder.records.slots.capacity"])
                self.line(f"if (recorder.records.slots.has_overflowed()) {{ {full} }}")
                self.line(f"else {{ {self.report(OTHER_SLOTS, ())} }}")
        elif node in ordering.sums:
            added = f"recorder.add({ordering.sums[node]}, {access.type.name.upper()}, &{place}, {operands[0]})"
            with self.unless_counting(node), self.block(f"if (!{added})"):
                self.line(f"{at_once};")
                self.line(self.report(TOO_MANY_RECORDS, ["recorder.records.sums.capacity"]))
        else:
            if self.may_meet_sums(node):
                self.line(f"recorder.settle<{_wide_name(access.type)}>(&{place});")
            self.line(f"{result} = recorder.records.is_counting ? {place} : {at_once};")

    # Reports

    def report(self, check: Check, values: Sequence[str]) -> str:
        self.reads_thread = True
        self.code.needs.add("faults")
        site = self.code.sites.setdefault((check, self.location), len(self.code.sites))
        condition = "if (!recorder.records.is_counting) " * self.code.counts_first
        return f"{condition}report({', '.join(['thread', str(site), *values])});"

    def emit_check(self, node: Node) -> None:
        if node.attr.kind != "index" or self.code.check_bounds:
            self.line(f"if (!{self.name(node.args[0])}) {self.report(node.attr, self.read(node.args[1:]))}")

    def emit_print(self, node: Node) -> None:
        with self.unless_counting(node):
            for call in spellings.printf_calls(node.attr, [value.type for value in node.args], self.read(node.args)):
                self.line(call)

    # Control flow

    def emit_call(self, node: Node) -> None:
        name, context = self.code.callee(node.attr)
        self.reads_thread |= "thread" in context
        # What a call refers to lies in local memory. Of a copy, only the paths that make the call pay for that.
        context = ["Thread(thread)" if each == "thread" else each for each in context]
        self.declare(node.results)
        given = [each for arg in node.args for each in _variables(arg, self.name(arg))]
        self.line(f"{name}({', '.join([*context, *given, *self.read(node.results)])});")

    def emit_native(self, node: Node) -> None:
        slots, count = self.fresh("slots"), len(node.args)
        self.line(f"uint64 {slots}[{count + len(node.results) or 1}];")
        for position, value in enumerate(node.args):
            self.line(f"{slots}[{position}] = to_slot<{type_name(value.type)}>({self.name(value)});")
        self.line(f"::{node.attr.name}({slots});")
        for position, result in enumerate(node.results, count):
            self.define(result, f"bitcast<{type_name(result.type)}>({slots}[{position}])")

    def emit_if(self, node: Node) -> None:
        then, other = node.regions
        self.declare(node.results)
        with self.block(f"if ({self.name(node.args[0])})"):
            self.region(then)
            self.assign(node.results, then.yields)
        if other.nodes or not all(value.undefined for value in other.yields):
            with self.otherwise():
                self.region(other)
                self.assign(node.results, other.yields)

    def emit_loop(self, node: Node) -> None:
        body = node.regions[0]
        self.declare(node.results)
        self.declare(body.params)
        self.assign(body.params, node.args)
        self.loops.append(node)
        self.lines += ["#pragma unroll 1"] * (node.attr == ROLLED)
        self.lines += ["#pragma unroll"] * (isinstance(node.attr, Trips) and node.attr.is_unrolled)
        with self.block("while (true)"):
            self.region(body)
            self.assign(body.params, body.yields)
        self.loops.pop()

    def emit_each_thread(self, node: Node) -> None:
        with self.block(self.code.thread_loop[0]):
            for statement in self.code.thread_loop[1:]:
                self.line(statement)
            self.region(node.regions[0])

    def emit_break_if(self, node: Node) -> None:
        with self.block(f"if ({self.name(node.args[0])})"):
            self.assign(self.loops[-1].results, node.args[1:])
            self.line("break;")

    # Blocks

    def emit_shared(self, node: Node) -> None:
        self.code.needs.add("shared_memory")
        self.define(node.results[0], f"shared_memory + {self.code.offsets[node]}")

    def emit_reserved(self, node: Node) -> None:
        self.define(node.results[0], f"::shared_memory + {node.attr}")

    def emit_registers(self, node: Node) -> None:
        self.names[node.results[0]] = name = self.fresh("tile")
        for offset, type in node.attr.components.items():
            self.line(f"{type_name(type)} {name}_{offset}[{node.attr.layout.slot_count}];")

    def emit_barrier(self, node: Node) -> None:
        if node.attr == AFTER_SNIPPET:
            self.code.needs.add("snippet_barriers")
            self.line("treadle_snippets::wait_for_snippet();")
            return
        self.line("__syncthreads();")
        if node.attr is not None:
            self.code.needs.update(("grid", "grid_barrier") if is_grid_sync(node) else ("grid",))
            self.line(spellings.BEYOND_THE_BLOCK[node.attr])

    def emit_place(self, node: Node) -> None:
        if node.attr == "cluster_rank":
            self.code.needs.add("grid")
        self.define(node.results[0], spellings.PLACES[node.attr])

    def emit_parallel(self, node: Node) -> None:
        """Its results are of this lane's runs alone."""
        body = node.regions[0]
        for result, operation in zip(node.results, node.attr.reductions, strict=True):
            self.define(result, literal(result.type, reduction_identity(operation, result.type)))
        with self.block(self.share_of_runs(node)):
            self.split_run(body.params, node.args)
            self.region(body)
            for result, operation, value in zip(node.results, node.attr.reductions, body.yields, strict=True):
                combined = spellings.elementwise(operation, result.type, self.read((result, value)))
                self.line(f"{self.name(result)} = {combined};")

    def share_of_runs(self, node: Node) -> str:
        """The opening of a loop of `run`."""
        width, runs = self.code.width, node.args[0].const if len(node.args) == 1 else None
        if runs is not None and runs <= width:
            return f"if (const int32 run = hardware_lane(); {'true' if runs == width else f'run < {runs}'})"
        counts = [
            f"({self.name(n)} > 0 ? {self.name(n)} : 0)" if n.const is None else str(max(n.const, 0)) for n in node.args
        ]
        return f"for (int32 run = hardware_lane(); run < {' * '.join(counts) or 1}; run += {width})"

    def split_run(self, indices: Sequence[Value], counts: Sequence[Value]) -> None:
        for axis, index in enumerate(indices):
            divisors = "".join(f" / uint32({count})" for count in self.read(counts[:axis:-1]))
            self.define(index, f"run{divisors}" + f" % uint32({self.name(counts[axis])})" * (axis > 0))

    def emit_warp_reduce(self, node: Node) -> None:
        self.code.needs.add("reductions")
        type, combined = type_name(node.args[0].type), spellings.elementwise(node.attr, node.args[0].type, ("a", "b"))
        combine = f"[]({type} a, {type} b) -> {type} {{ return {combined}; }}"
        self.define(node.results[0], f"warp_reduce<{self.code.width}>({self.name(node.args[0])}, {combine})")

    # Tensor cores and asynchronous copies

    def instruction(self, name: str) -> str:
        self.code.needs.add("matrices")
        return f"ptx::{name}"

    def emit_mma(self, node: Node) -> None:
        sums, operands = self.fresh("sums"), self.read(node.args)
        self.line(f"float {sums}[] = {{{', '.join(operands[:4])}}};")
        self.line(f"{self.instruction(f'mma_{node.attr}')}({sums}, {', '.join(operands[4:])});")
        self.names.update((result, f"{sums}[{k}]") for k, result in enumerate(node.results))

    def emit_to_tf32(self, node: Node) -> None:
        self.define(node.results[0], f"{self.instruction(node.op)}({self.name(node.args[0])})")

    def emit_copy_async(self, node: Node) -> None:
        self.line(f"{self.instruction(node.op)}<{node.attr}>({', '.join(self.read(node.args))});")

    def emit_commit_copies(self, node: Node) -> None:
        self.line(f"{self.instruction(node.op)}();")

    def emit_wait_for_copies(self, node: Node) -> None:
        self.line(f"{self.instruction(node.op)}<{node.attr}>();")


def _has_halves(function: Function) -> bool:
    values = [*function.body.yields, *(value for node in function.body.walk() for value in (*node.args, *node.results))]
    return any(getattr(type, "element", type) in spellings.HALVES for type in {value.type for value in values})


def _wide_name(type: ScalarType) -> str:
    """Of the type in which a float computes."""
    return type_name(F32 if type in spellings.HALVES else type)
