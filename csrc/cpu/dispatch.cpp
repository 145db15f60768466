#include "cpu/dispatch.h"

#include <atomic>

namespace detops::cpu {
namespace {

std::atomic<Isa> active{widest_isa()};

}  // namespace

Isa widest_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and BMI2 also has the F16C, BMI and POPCNT that we compile with,
  // and every one with AVX-512 has PREFETCHW.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa active_isa() { return active.load(std::memory_order_relaxed); }

void set_active_isa(Isa isa) { active = min(isa, widest_isa()); }

}  // namespace detops::cpu
