#include <ATen/cpu/Utils.h>

#include <cstdlib>
#include <string_view>

#include <nopad/ops/runtime/cpu_features.h>
#include <nopad/ops/runtime/device.h>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace nopad {

CpuFeatures get_cpu_features() {
  const char* env_value = std::getenv("NOPAD_CPU_WITHOUT");
  const std::string_view disabled_feature = env_value == nullptr ? "" : env_value;
  TORCH_CHECK_VALUE(disabled_feature.empty() || disabled_feature == "amx" ||
                        disabled_feature == "vnni" || disabled_feature == "mmla",
                    "NOPAD_CPU_WITHOUT must be amx, vnni or mmla, got ", disabled_feature);
#if defined(__x86_64__)
  if (disabled_feature == "vnni") return {};
  const Backend backend = select_backend(c10::kCPU);
  if (backend == Backend::kAvx2) return {.vnni = __builtin_cpu_supports("avxvnni") != 0};
  if (backend == Backend::kAvx512) {
    // `init_amx` asks Linux for permission to use the tile registers, which may be denied.
    return {.vnni = __builtin_cpu_supports("avx512vnni") != 0,
            .amx = disabled_feature != "amx" && __builtin_cpu_supports("amx-bf16") &&
                   __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("avx512bf16") &&
                   at::cpu::init_amx()};
  }
#elif defined(__aarch64__) && defined(__linux__)
  const auto hwcap = getauxval(AT_HWCAP),
             hwcap2 = disabled_feature == "mmla" ? 0 : getauxval(AT_HWCAP2);
  return {.fp16 = (hwcap & HWCAP_ASIMDHP) != 0,
          .dotprod = (hwcap & HWCAP_ASIMDDP) != 0,
          .bf16 = (hwcap2 & HWCAP2_BF16) != 0,
          .i8mm = (hwcap2 & HWCAP2_I8MM) != 0};
#endif
  return {};
}

}  // namespace nopad
