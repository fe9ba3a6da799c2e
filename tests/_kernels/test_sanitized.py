"""The kernels' tests once more, on an extension that is built with sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

from support.sanitized import extension

import pytest

HERE = Path(__file__).parent


@pytest.mark.build
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_the_bindings_and_the_widest_kernels_pass_under_address_sanitizer(tmp_path):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        extension.VARIABLE: str(extension.build(tmp_path)),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider"]
    command += [HERE / "test_kernels.py", HERE / "test_coded_kernels.py", HERE / "test_conversions.py"]
    command += [HERE / "test_activation_codes.py"]
    command += ["-k", "not hard_cases"]  # of the encoding, whose kernels the other tests cover
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-4000:] + result.stderr[:4000]
