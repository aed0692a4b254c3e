"""A pytest plug-in: a test or file that fails for want of an optional package is skipped instead.

It goes by the text of the error, which covers child processes too. With the extra `dev`, none of them is missing.
"""

import importlib.util
import re

import pytest

_OF_EXTRAS = {"blosc": "blosc", "cpp": "ziglang", "cuda": "cuda", "export": "tvm_ffi", "usd": "pxr"}
_OTHERS = "cloudpickle dask distributed IPython jax jedi matplotlib mkdocs mpi4py mpmath PIL scipy torch".split()
_COMPLAINT = re.compile(r"^(?:E |\w+Error).*(?:No module named '(\w+)|pip install 'treadle\[(\w+)\]')", re.MULTILINE)


def _skip_if_one_is_missing(report):
    for module, extra in _COMPLAINT.findall(f"{report.longreprtext}\n{report.capstderr}") if report.failed else ():
        name = _OF_EXTRAS.get(extra, module)
        if name in (*_OF_EXTRAS.values(), *_OTHERS) and importlib.util.find_spec(name) is None:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs the package {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_one_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_one_is_missing((yield))
