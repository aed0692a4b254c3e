"""What an entry records about its machine code, and which builds may run that code. The others compile its IR."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle._core.aot.artifacts import Contents, Entry
from treadle._core.aot.plain import Records, from_plain, to_plain
from treadle._core.aot.stored_ir import RECORDS
from treadle._core.runtime.devices.device import Device

if TYPE_CHECKING:
    from treadle._core.cuda.compiler import Binary
    from treadle._core.cuda.translation import Interface

_CPU_PACKAGES = ("treadle._core.ir.", "treadle._core.cpu.", "treadle._core.passes.")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(_CPU_PACKAGES) or "." in name:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of Treadle's records")
        return super().find_class(module, name)


def cpu_code(program: Any, start: int) -> tuple[bytes, dict[str, Any]]:
    """Object code to put at `start` in the file, and its details.

    It calls the pool and the support routines, which any build may change. So only this build opens the details.
    """
    variant, processor, binary = program.typical_binary()
    records = pickle.dumps((variant, processor, binary._replace(code=b"")))
    return binary.code, {"start": start, "stop": start + len(binary.code), "records": records.hex()}


def cuda_records() -> Records:
    from treadle._core.cuda.attributes import Limits
    from treadle._core.cuda.ordering import RecordDemand
    from treadle._core.cuda.thread_mapping import ThreadMapping
    from treadle._core.cuda.translation import Interface

    return {
        **RECORDS,
        "Interface": Interface,
        "Limits": Limits,
        "RecordDemand": RecordDemand,
        "ThreadMapping": ThreadMapping,
    }


def cuda_details(interface: Interface, typical: Binary | None) -> dict[str, Any]:
    """An image needs nothing of Treadle but its launches, so it serves every build that launches the same way.

    The code for `typical` launches goes with the details. What it assumes is not stored, so only this build runs it.
    """
    from treadle._core.cuda.translation import LAUNCH_CONTRACT

    details = {"contract": LAUNCH_CONTRACT, "interface": to_plain(interface, cuda_records())}
    if typical is not None:
        details["typical"] = [typical.image.hex(), to_plain(typical.interface, cuda_records())]
    return details


def stored_program(device: Device, contents: Contents, entry: Entry, options: Mapping[str, Any]) -> Any:
    program: Any = device.new_program(entry.kernel, options)
    details = entry.details
    if device.is_cuda:
        from treadle._core.cuda.compiler import Binary
        from treadle._core.cuda.translation import LAUNCH_CONTRACT

        if details["contract"] == LAUNCH_CONTRACT:
            general, typical = Binary(contents.code, from_plain(details["interface"], cuda_records())), None
            if "typical" in details and contents.is_from_this_build and entry.block_dim == options["block_dim"]:
                image, interface = details["typical"]
                typical = Binary(bytes.fromhex(image), from_plain(interface, cuda_records()))
            program.adopt(general, typical)
    elif contents.is_from_this_build:
        variant, processor, binary = _Unpickler(io.BytesIO(bytes.fromhex(details["records"]))).load()
        program.adopt(variant, processor, binary._replace(code=contents.code[details["start"] : details["stop"]]))
    return program
