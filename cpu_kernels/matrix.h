// Expert weights in the portable layout, which jmoe/formats/packed.py defines:
//
//     weight = (decode(code) - zero_point) * block_scale * expert_scale
#pragma once

#include <cstddef>
#include <cstdint>

namespace jmoe {

// The types of codes, scales and biases. jmoe/backends/cpu/calls.py lists them in this order.
enum class Type : uint8_t { kNone, kBf16, kF16, kF32, kE4m3, kE8m0, kE2m1, kInt8, kInt4, kInt2 };

constexpr int64_t Bits(Type type) {
  switch (type) {
    case Type::kNone:
      return 0;
    case Type::kF32:
      return 32;
    case Type::kBf16:
    case Type::kF16:
      return 16;
    case Type::kE4m3:
    case Type::kE8m0:
    case Type::kInt8:
      return 8;
    case Type::kE2m1:
    case Type::kInt4:
      return 4;
    case Type::kInt2:
      return 2;
  }
  return 0;
}

// Codes of a quantized type are packed along K into 32-bit words. Floats are stored plainly.
constexpr bool IsQuantized(Type element) { return Bits(element) > 0 && Bits(element) <= 8; }
constexpr int64_t BytesPerCell(Type element) {
  return IsQuantized(element) ? 4 : Bits(element) / 8;
}
constexpr int64_t InputsPerCell(Type element) {
  return IsQuantized(element) ? 32 / Bits(element) : 1;
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// One [k, n] matrix, or the first of a stack of them. Arrays that the format lacks are null.
struct Matrix {
  Type element = Type::kNone;
  Type scale_type = Type::kNone;
  Type bias_type = Type::kNone;
  int64_t k = 0;
  int64_t n = 0;
  int64_t block_k = 0;
  int64_t block_n = 0;
  const std::byte* codes = nullptr;      // [code_rows, n] cells
  const std::byte* scales = nullptr;     // [blocks along K, blocks along N]
  const uint8_t* zero_points = nullptr;  // As `scales`
  const float* expert_scale = nullptr;   // One
  const int32_t* permutation = nullptr;  // [k]: stored input i multiplies x[permutation[i]]
  const std::byte* bias = nullptr;       // [n]

  [[nodiscard]] int64_t code_rows() const { return CeilDiv(k, InputsPerCell(element)); }
  [[nodiscard]] int64_t code_bytes() const { return code_rows() * n * BytesPerCell(element); }
  [[nodiscard]] int64_t blocks() const { return CeilDiv(k, block_k) * CeilDiv(n, block_n); }
  [[nodiscard]] int64_t scale_bytes() const { return blocks() * Bits(scale_type) / 8; }
  [[nodiscard]] int64_t bias_bytes() const { return n * Bits(bias_type) / 8; }

  // The matrix that lies `expert` places further on in the stack.
  [[nodiscard]] Matrix At(int64_t expert) const {
    const auto advance = [expert](auto* array, int64_t size) {
      return array ? array + expert * size : nullptr;
    };
    Matrix one = *this;
    one.codes = advance(codes, code_bytes());
    one.scales = advance(scales, scale_bytes());
    one.zero_points = advance(zero_points, blocks());
    one.expert_scale = advance(expert_scale, 1);
    one.permutation = advance(permutation, k);
    one.bias = advance(bias, bias_bytes());
    return one;
  }
};

}  // namespace jmoe
