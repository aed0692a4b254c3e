import shutil
import subprocess

import pytest

from treadle._core.aot.c_text import read_part


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_an_exported_kernel_finds_the_tightest_quota(tmp_path):
    part = read_part("cores.c").partition("static int count_cores")[0]
    part = part.replace("/sys/fs/cgroup", "groups").replace("/proc/self/cgroup", "membership")
    headers = "".join(f"#include <{name}.h>\n" for name in ("stdbool", "stdio", "string"))
    main = "int main(void) { return quota_cores(99); }"
    (tmp_path / "quota.c").write_text(f"{headers}{part}{main}")
    subprocess.run(["gcc", "quota.c", "-o", "quota"], cwd=tmp_path, check=True)
    files = {"a/b/cpu.max": "max 100", "a/cpu.max": "250 100", "cpu.max": "800 100"}
    files |= {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}
    for name, contents in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(contents)
    for membership, cores in [("0::/a/b", 3), ("0::/", 8), ("3:cpu,cpuacct:/x", 2), ("4:memory:/a", 99)]:
        (tmp_path / "membership").write_text(membership + "\n")
        assert subprocess.run(["./quota"], cwd=tmp_path).returncode == cores
