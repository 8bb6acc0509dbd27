import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]  # The x86 instruction sets, by ascending vector width.


def list_narrower_capabilities():
    native = torch.backends.cpu.get_cpu_capability()
    return CAPABILITIES[: CAPABILITIES.index(native)] if native in CAPABILITIES else []


@pytest.mark.cpu_only
@pytest.mark.parametrize("capability", list_narrower_capabilities())
def test_kernel_tests_pass_with_narrower_instruction_set(capability):
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability.lower()}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "kernels", Path(__file__).parent]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
