// A read-only tensor of any element type and strides, without torch.
#pragma once

#include "core/box.h"

namespace detops {

enum class DType : int32_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

template <class S>
constexpr DType kDTypeOf = sizeof(S) == 4 ? DType::kFloat32 : DType::kFloat64;
template <>
inline constexpr DType kDTypeOf<int64_t> = DType::kInt64;

DETOPS_INLINE constexpr bool is_floating(DType dtype) { return dtype >= DType::kFloat16; }

// Half types are widened to float.
DETOPS_INLINE constexpr DType compute_type(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

DETOPS_INLINE float widen_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

DETOPS_INLINE float widen_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00u ? 224u : 112u) << 23);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : rebiased) | (bits & 0x8000u) << 16);
}

DETOPS_INLINE constexpr int64_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kFloat64: return 8;
    case DType::kInt32:
    case DType::kFloat32: return 4;
    case DType::kInt16:
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    default: return 1;
  }
}

struct View {
  const void* data = nullptr;  // null for an absent optional input
  DType dtype = DType::kFloat32;
  int64_t stride[4] = {};  // in elements; 0 along a dimension that is broadcast

  DETOPS_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  DETOPS_INLINE const Element* as() const {
    return static_cast<const Element*>(data);
  }

  // The element `offset` elements from the start, converted to T.
  template <class T>
  DETOPS_INLINE T at(int64_t offset) const {
    if (dtype == DType::kFloat32) return static_cast<T>(as<float>()[offset]);
    if (dtype == DType::kInt64) return static_cast<T>(as<int64_t>()[offset]);
    // The hint keeps this case out of the jump table.
    if (__builtin_expect(dtype == DType::kFloat64, 1)) return static_cast<T>(as<double>()[offset]);
    switch (dtype) {
      case DType::kFloat16: return static_cast<T>(widen_float16(as<uint16_t>()[offset]));
      case DType::kBFloat16: return static_cast<T>(widen_bfloat16(as<uint16_t>()[offset]));
      case DType::kInt32: return static_cast<T>(as<int32_t>()[offset]);
      case DType::kInt16: return static_cast<T>(as<int16_t>()[offset]);
      case DType::kInt8: return static_cast<T>(as<int8_t>()[offset]);
      default: return static_cast<T>(as<uint8_t>()[offset]);
    }
  }

  // Four elements, `step` apart.
  template <class S>
  DETOPS_INLINE Box<S> box_at(int64_t offset, int64_t step) const {
    if (dtype == kDTypeOf<S>) {
      const S* first = as<S>() + offset;
      if (step == 1) return *reinterpret_cast<const Box<S>*>(first);
      return {first[0], first[step], first[2 * step], first[3 * step]};
    }
    return {at<S>(offset), at<S>(offset + step), at<S>(offset + 2 * step),
            at<S>(offset + 3 * step)};
  }
};

// Calls `function` with a zero of the compute_type.
template <class Function>
inline __attribute__((always_inline)) void with_compute_type(DType dtype, Function function) {
  if (dtype == DType::kFloat64) {
    function(double{});
  } else {
    function(float{});
  }
}

template <DType kDType>
struct KnownType {
  static constexpr DType kValue = kDType;
};

// Calls `function` with the KnownType of `dtype`, whose compute type is S. Choosing it outside a
// loop leaves that free of branches, so that its loads can wait for memory together.
template <class S, class Function>
DETOPS_INLINE void with_stored_type(DType dtype, Function function) {
  if (sizeof(S) == 8 || dtype == DType::kFloat32) {
    function(KnownType<kDTypeOf<S>>{});
  } else if (dtype == DType::kFloat16) {
    function(KnownType<DType::kFloat16>{});
  } else {
    function(KnownType<DType::kBFloat16>{});
  }
}

}  // namespace detops
