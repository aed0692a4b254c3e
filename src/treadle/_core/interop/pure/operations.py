"""A call with the transformations that have been applied to it.

    operation                  operands                                       results
    a call                     its inputs                                     its outputs, then a token if it records
    a "jvp" of a parent        the parent's, its residuals, input tangents    output tangents
    a "vjp" of a parent        the parent's, its residuals, output seeds      input gradients

The residuals of a call are the outputs that its backward pass reads, and the token. All operands and results start with
the axes of `batch`. An operand that the items share has an extent of 1 there, and so has its summed gradient.

Any chain of derivatives can be described, batched and transposed, so an unused one costs nothing. It is computed as the
sum of its `terms`, which must be of the first or second order.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from treadle._core.interop.pure import functions
from treadle._core.interop.pure.buffers import Arguments, Buffer
from treadle._core.interop.pure.functions import Call, Function
from treadle._core.interop.pure.signatures import Operand, Shape
from treadle._core.interop.pure.terms import Derivative, Term, expand
from treadle._core.runtime import observers
from treadle._core.types import scalars


@dataclasses.dataclass(frozen=True)
class Operation:
    call: Call
    batch: Shape = ()
    saved: tuple[int, ...] | None = None  # If the call records for a gradient: the results that are residuals.
    derivatives: tuple[Derivative, ...] = ()

    @property
    def function(self) -> Function:
        return functions.find(self.call.function)

    @property
    def parent(self) -> Operation:
        return dataclasses.replace(self, derivatives=self.derivatives[:-1])

    @property
    def operand_count(self) -> int:
        if not self.derivatives:
            return len(self.call.operand_paths)
        parent, (mode, inputs, outputs) = self.parent, self.derivatives[-1]
        return parent.operand_count + len(parent.residuals) + len(inputs if mode == "jvp" else outputs)

    @property
    def residuals(self) -> tuple[int, ...]:
        """The results that its derivatives take after its operands."""
        return () if self.derivatives or self.saved is None else (*self.saved, len(self.call.results))

    @property
    def root(self) -> Operation:
        """The call itself."""
        return dataclasses.replace(self, derivatives=())

    @property
    def fixed(self) -> range:
        """The operands that are residuals. It has no derivative by them, since that by the inputs accounts for all."""
        count = len(self.call.operand_paths)
        return range(count, count + len(self.root.residuals)) if self.derivatives else range(0)

    @property
    def terms(self) -> tuple[Term, ...]:
        fixed = self.fixed
        return expand(fixed.start, len(fixed), len(self.call.results), self.derivatives) if self.derivatives else ()

    @property
    def in_out(self) -> dict[int, int]:
        """The operands that results start as copies of, with those results."""
        if self.derivatives:
            return {}
        paths = self.call.operand_paths
        return {paths.index(path): at for at, (path, _, _) in enumerate(self.call.results) if path in paths}

    def results(self, operands: Sequence[Operand]) -> list[Operand]:
        if self.derivatives:
            mode, inputs, outputs = self.derivatives[-1]
            if mode == "vjp":
                return [operands[at] for at in inputs]
            return list(map(self.parent.results(operands).__getitem__, outputs))
        results = [Operand((*self.batch, *shape), getattr(scalars, name)) for _, shape, name in self.call.results]
        return results if self.saved is None else [*results, Operand(self.batch, scalars.int32)]

    def _types(self, operands: Sequence[Operand]) -> dict[str, Any]:
        items = (operand._replace(shape=operand.shape[len(self.batch) :]) for operand in operands)
        return self.function.signature.types(dict(zip(self.call.operand_paths, items, strict=False)))

    # Transformations

    def recording(self, operands: Sequence[Operand]) -> Operation:
        """The form to run if a derivative may follow. Its results start with this one's."""
        if self.derivatives or self.saved is not None:
            return self
        paths = self.function.outputs_to_save(self._types(operands))
        return dataclasses.replace(self, saved=tuple(at for at, x in enumerate(self.call.results) if x[0] in paths))

    def derivative(self, mode: Literal["jvp", "vjp"], inputs: Sequence[int], outputs: Sequence[int]) -> Operation:
        """Of an operation that `recording` has given."""
        added = Derivative(mode, tuple(inputs), tuple(outputs))
        return dataclasses.replace(self, derivatives=(*self.derivatives, added))

    def batched(self, size: Any) -> Operation:
        """Each operand gets a first axis: of `size` if it is mapped or among `unshared`, and otherwise of 1."""
        return dataclasses.replace(self, batch=(size, *self.batch))

    @property
    def unshared(self) -> set[int]:
        """The operands that each item of a batch needs for itself, since they or their gradients are written."""
        if not self.derivatives:
            return set(self.in_out)
        parent = self.parent
        return {*parent.unshared, *self.derivatives[-1].inputs, *range(parent.operand_count, self.operand_count)}

    # Running

    def require(self) -> None:
        """Raise unless it can be run."""
        for term in self.terms:
            if term.order > 2:
                raise NotImplementedError(
                    f"the operator '{self.function.signature.name}' has first and second derivatives, but no third. "
                    "Let a kernel compute the first with wp.grad or wp.jvp, and make an operator of that"
                )
            paths = self.call.operand_paths
            self.function.require_gradient([paths[at] for at in sorted(term.varied)])

    def can_replay(self, operands: Sequence[Operand]) -> bool:
        """Whether a CUDA graph of one run does what another run would."""
        if not all(term.is_gradient for term in self.terms):
            return False
        return self.function.can_replay(self._types(operands), self.call.operand_paths, bool(self.derivatives))

    def run(self, device: Any, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        """On the current stream. No tape that is recording around it sees the work."""
        with observers.own_scope():
            (self._run_terms if self.derivatives else self._run_forward)(device, operands, results)

    def _run_forward(self, device: Any, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        function = self.function
        arguments = function.arguments(self.call, device, self.batch, operands, results[: len(self.call.results)])
        arguments.token = None if self.saved is None else results[-1]
        arguments.start_outputs()
        if 0 not in self.batch:
            function.forward(arguments.merged())

    def _run_terms(self, device: Any, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        terms = self.terms
        if len(terms) == 1 and terms[0].is_gradient and len(terms[0].slots[1]) == len(results):
            self._run_backward(terms[0], device, operands, results)
            return
        from treadle._core.interop.pure import products

        for result in results:
            result.assign(None)
        for term in terms if 0 not in self.batch else ():
            if term.is_gradient:
                parts = {at: results[at].empty_like() for at in term.slots[1].values()}
                self._run_backward(term, device, operands, parts)
                for at, part in parts.items():
                    products.add_to(results[at], part)
            else:
                arguments = self._with_slots(term, device, operands, results)
                self.function.on_tapes(arguments.merged(), functools.partial(products.add_term, term.open))

    def _run_backward(self, term: Term, device: Any, operands: Sequence[Buffer], results: Any) -> None:
        """Write the `results` at the positions that the term names."""
        root, inputs = self.root, list(operands[: self.fixed.start])
        seeds = {output: operands[at] for output, at in term.slots[0].items()}
        gradients = {wanted: results[at] for wanted, at in term.slots[1].items()}
        # An input that is also an output ends with what the pass leaves of that output's gradient.
        of_outputs = {result: gradients.pop(at) for at, result in root.in_out.items() if at in gradients}
        for at, gradient in gradients.items():
            gradient.assign(None)
            inputs[at] = inputs[at].with_gradient(gradient)
        outputs = []
        for at, result in enumerate(root.results(())[:-1]):
            output = Buffer.allocate(device, *result)
            if result.has_gradient:  # The pass uses up the seeds, so it gets copies.
                gradient = of_outputs.get(at) or output.empty_like()
                gradient.assign(seeds.get(at))
                output = output.with_gradient(gradient)
            outputs.append(output)
        if 0 not in self.batch:
            self.function.backward(self._with_residuals(device, inputs, outputs, operands).merged())

    def _with_slots(self, term: Term, device: Any, operands: Sequence[Buffer], results: Sequence[Buffer]) -> Arguments:
        """Its gradients hold nothing. They only tell a tape which arrays have tangents."""
        inputs, varied = operands[: self.fixed.start], term.varied
        inputs = [x.with_gradient(x.empty_like()) if at in varied else x for at, x in enumerate(inputs)]
        outputs = []
        for result in self.root.results(())[:-1]:
            output = Buffer.allocate(device, *result)
            outputs.append(output.with_gradient(output.empty_like()) if result.has_gradient else output)
        arguments = self._with_residuals(device, inputs, outputs, operands)
        for position, slot in enumerate(term.slots):
            paths = self.call.operand_paths if position else list(arguments.outputs)
            buffers = results if position == term.open else operands
            arguments.slots += ({paths[key]: buffers[at] for key, at in slot.items()},)
        return arguments

    def _with_residuals(
        self, device: Any, inputs: Sequence[Buffer], outputs: Sequence[Buffer], operands: Sequence[Buffer]
    ) -> Arguments:
        assert self.saved is not None
        arguments = self.function.arguments(self.call, device, self.batch, inputs, outputs)
        *saved, arguments.token = operands[len(inputs) : len(inputs) + len(self.saved) + 1]
        arguments.saved = {self.call.results[at][0]: each for at, each in zip(self.saved, saved, strict=True)}
        return arguments

    # As text, which is how compiled programs hold it

    def encode(self) -> tuple[str, list[Any]]:
        """The text, and the symbolic integers that it refers to."""
        symbols: list[Any] = []

        def refer(symbol: Any) -> dict[str, int]:
            symbols.append(symbol)
            return {"symbol": len(symbols) - 1}

        return json.dumps([self.call, self.batch, self.saved, self.derivatives], default=refer), symbols

    @staticmethod
    def decode(text: str, symbols: Sequence[Any] = ()) -> Operation:
        return _decode(text, lambda reference: symbols[reference["symbol"]]) if symbols else _decode_plain(text)


def _decode(text: str, look_up: Callable[[dict[str, int]], Any] | None = None) -> Operation:
    call, batch, saved, derivatives = _as_tuples(json.loads(text, object_hook=look_up))
    return Operation(Call(*call), batch, saved, tuple(Derivative(*each) for each in derivatives))


_decode_plain = functools.lru_cache(1024)(_decode)


def _as_tuples(data: Any) -> Any:
    return tuple(map(_as_tuples, data)) if isinstance(data, list) else data
