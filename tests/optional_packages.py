"""A pytest plug-in: a test or file that fails for want of an optional package is skipped instead.

It goes by the text of the error, which covers child processes too. With the extra `dev` it is not used, so
that a wrong import fails there.
"""

import importlib.util
import re
import sys

import pytest

_OF_EXTRAS = {"blosc": "blosc", "cpp": "ziglang", "cuda": "cuda", "export": "tvm_ffi", "usd": "pxr"}
_NOT_OPTIONAL = {*sys.stdlib_module_names, "", "treadle", "warp"}
_COMPLAINT = re.compile(r"^(?:E |\w+Error).*(?:No module named '(\w+)|pip install 'treadle\[(\w+)\]')", re.MULTILINE)


def has_dev_extra():
    return importlib.util.find_spec("importlinter") is not None


def _skip_if_one_is_missing(report):
    for module, extra in _COMPLAINT.findall(f"{report.longreprtext}\n{report.capstderr}") if report.failed else ():
        name = _OF_EXTRAS.get(extra, module)
        if name not in _NOT_OPTIONAL and importlib.util.find_spec(name) is None:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs the package {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_one_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_one_is_missing((yield))
