// Writes a result in a tensor's own floating type, rounded to nearest even.
#pragma once

#include "core/view.h"

namespace detops {

DETOPS_INLINE uint16_t narrow_to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const bool nan = (bits & 0x7fffffffu) > 0x7f800000u;
  return (nan ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// In integers, apart from one addition, so that loops over it are vectorised. A NaN keeps its
// leading bits, as in the processor's own conversion.
DETOPS_INLINE uint16_t narrow_to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // The last bit of 0.5f is worth as much as that of a subnormal half.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  const uint32_t tiny = -uint32_t{magnitude < 113u << 23};
  const uint32_t rounded = min((subnormal & tiny) | (normal & ~tiny), 0x7c00u);
  const uint32_t payload = -uint32_t{magnitude > 0x7f800000u} & (0x200u | (bits >> 13 & 0x3ffu));
  return rounded | payload | (bits >> 16 & 0x8000u);
}

template <class S>
DETOPS_INLINE void write_float(void* array, DType dtype, int64_t index, S value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else if (dtype == DType::kFloat64) {
    static_cast<double*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] =
        dtype == DType::kFloat16 ? narrow_to_float16(value) : narrow_to_bfloat16(value);
  }
}

}  // namespace detops
