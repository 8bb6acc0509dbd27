"""Estimates the multiply pipeline utilization of the Arm GEMM inner loops with llvm-mca.

The script reads the objects of `make build-arm`, and measures no real processor. Utilization is the
cycle count of a loop's multiplications alone, divided by that of the entire loop.
"""

import argparse
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness import (
    print_header,
    print_row,
)

OBJECTS = Path(__file__).parents[1] / "build/arm/ops/CMakeFiles/nopad_baseline.dir/layers/conv"
ARMV8_2_CPUS, MMLA_CPUS = (
    ("cortex-a76", "neoverse-n1"),
    ("neoverse-n2", "neoverse-v1", "neoverse-v2"),
)


class GemmKernel(NamedTuple):
    function: str  # a regex for the instantiations with a full register tile
    mnemonic: str
    processors: tuple[str, ...]


GEMM_KERNELS = {
    "float32": GemmKernel(
        r"multiply_panels<4, true, true, 6, float,", "fmla", ARMV8_2_CPUS + MMLA_CPUS
    ),
    "float16": GemmKernel(
        r"multiply_low_precision_panels<.*Float16Format, 4,", "fmla", ARMV8_2_CPUS
    ),
    "bfloat16": GemmKernel(
        r"multiply_low_precision_panels<.*Bfloat16MmlaFormat, 4,", "bfmmla", MMLA_CPUS
    ),
    "int8 by sdot": GemmKernel(
        r"multiply_low_precision_panels<.*DotFormat, 4,", "sdot", ARMV8_2_CPUS + MMLA_CPUS
    ),
    "int8 by smmla": GemmKernel(
        r"multiply_low_precision_panels<.*MmlaFormat<int>>, 4,", "smmla", MMLA_CPUS
    ),
}


def read_output(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def disassemble_functions(llvm: str) -> dict[str, dict[int, str]]:
    """Map each function's name to its instructions, keyed by address."""
    options = ("--disassemble", "--demangle", "--no-show-raw-insn")
    listing = read_output(f"llvm-objdump-{llvm}", *options, *OBJECTS.rglob("cpu.cpp.o"))
    return {
        name: {
            int(address, 16): instruction
            for address, instruction in re.findall(r"(\w+): +\t(.*)", body)
        }
        for name, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    }


def find_inner_loop(instructions: dict[int, str], mnemonic: str) -> list[str]:
    """Return the compute-bound innermost loop with the most `mnemonic` instructions."""
    loops = []
    for end, instruction in instructions.items():
        if branch := re.match(r"(?:b|b\.\w+|[ct]bn?z)\t.*?0x(\w+) <", instruction):
            loop = [
                instructions[address]
                for address in range(int(branch[1], 16), end + 1, 4)
                if address in instructions
            ]
            if len(loop) < 3 * len(filter_instructions(mnemonic, loop)):
                loops.append((int(branch[1], 16), end, loop))
    innermost = [
        loop
        for start, end, loop in loops
        if not any(
            start <= other_start and other_end <= end and other is not loop
            for other_start, other_end, other in loops
        )
    ]
    return max(innermost, key=lambda loop: len(filter_instructions(mnemonic, loop)))


def filter_instructions(mnemonic: str, loop: list[str]) -> list[str]:
    return [instruction for instruction in loop if instruction.split()[0] == mnemonic]


def estimate_cycles(loop: list[str], processor: str, llvm: str) -> int:
    source = "\n".join(re.sub(r"0x\w+ <.*", ".", instruction) for instruction in loop)
    report = read_output(f"llvm-mca-{llvm}", "-mtriple=aarch64", f"-mcpu={processor}", text=source)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm", default="22", help="the LLVM version")
    llvm = parser.parse_args().llvm
    code = disassemble_functions(llvm)
    print_header("Inner loop", *ARMV8_2_CPUS, *MMLA_CPUS, "Stack accesses")
    for name, (function, mnemonic, processors) in GEMM_KERNELS.items():
        loops = [
            find_inner_loop(body, mnemonic)
            for key, body in code.items()
            if re.search(function, key)
        ]
        utilization = {
            cpu: min(
                estimate_cycles(filter_instructions(mnemonic, loop), cpu, llvm)
                / estimate_cycles(loop, cpu, llvm)
                for loop in loops
            )
            for cpu in processors
        }
        spills = sum("[sp" in instruction for loop in loops for instruction in loop)
        cells = (
            f"{utilization[cpu]:.0%}" if cpu in utilization else ""
            for cpu in ARMV8_2_CPUS + MMLA_CPUS
        )
        print_row(name, *cells, str(spills))


if __name__ == "__main__":
    main()
