import os
import tempfile


def pytest_configure(config):
    """Keep the tests, and the processes that they start, out of the user's kernel cache."""
    cache = tempfile.TemporaryDirectory(prefix="treadle-tests-")
    os.environ["TREADLE_CACHE_PATH"] = cache.name
    config.add_cleanup(cache.cleanup)
