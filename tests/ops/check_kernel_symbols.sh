#!/bin/sh
# Fails if an AVX object file contains code that could run before the CPU's features are checked:
# a static initializer, or a global function other than a kernel. See ops/runtime/kernel.h.
set -eu

symbols=$(nm --demangle --defined-only --print-file-name "$@")
echo "$symbols" | grep -q 'nopad::run_kernel<'
! echo "$symbols" | grep -E ' [TW] |_GLOBAL__sub_I' | grep -v ' void nopad::run_kernel<'
