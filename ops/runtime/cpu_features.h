#pragma once

namespace nopad {

/// Optional instruction set extensions that the kernels of the selected CPU backend can use.
struct CpuFeatures {
  bool vnni = false, amx = false;                                  // x86
  bool fp16 = false, dotprod = false, bf16 = false, i8mm = false;  // Arm
};

/// Detects the processor's features. NOPAD_CPU_WITHOUT disables some of them: "amx" disables AMX,
/// "vnni" disables VNNI and AMX, and "mmla" disables Arm's bf16 and i8mm.
CpuFeatures get_cpu_features();

}  // namespace nopad
