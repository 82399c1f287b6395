// The one kernel: walks a panel of a matrix in any format, with any arithmetic.
#pragma once

#include <algorithm>

#include "arithmetic.h"

namespace jmoe {
namespace {

constexpr int64_t kCacheLine = 64;
// How many rows ahead of their use the scales are fetched.
constexpr int64_t kBlocksAhead = 2;

// Inputs [begin, end), which lie in one step and in one block of scales.
//
// If blocks end inside a step, the step is taken once for each block, with the other inputs zero.
template <int64_t kStep>
class Segment {
 public:
  explicit Segment(const Matrix& matrix) : k_(matrix.k), block_k_(matrix.block_k) { Next(); }

  [[nodiscard]] bool exists() const { return begin_ < k_; }
  [[nodiscard]] int64_t begin() const { return begin_; }
  [[nodiscard]] int64_t end() const { return end_; }
  [[nodiscard]] int64_t step_begin() const { return begin_ / kStep * kStep; }
  [[nodiscard]] int64_t block() const { return block_; }
  [[nodiscard]] bool starts_block() const { return begin_ == block_ * block_k_; }

  void Next() {
    begin_ = end_;
    if (begin_ == (block_ + 1) * block_k_) ++block_;
    end_ = std::min({step_begin() + kStep, (block_ + 1) * block_k_, k_});
  }

 private:
  int64_t k_;
  int64_t block_k_;
  int64_t begin_ = 0;
  int64_t end_ = 0;
  int64_t block_ = 0;
};

JMOE_INLINE void Prefetch(const std::byte* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(from + i);
}

// One number for each of `columns` columns, from row `block` of an array with one for each block.
inline void DecodeBlockRow(const Matrix& matrix, Type type, const std::byte* array, int64_t block,
                           int64_t first_column, int64_t columns, float gain, float* to) {
  const int64_t bytes = Bits(type) / 8;
  if (matrix.block_n == 1) {
    const std::byte* row = array + (block * matrix.n + first_column) * bytes;
    Prefetch(row + kBlocksAhead * matrix.n * bytes, columns * bytes);
    DecodeNumbers(type, row, columns, gain, to);
    return;
  }
  const std::byte* row = array + block * CeilDiv(matrix.n, matrix.block_n) * bytes;
  int64_t index = first_column / matrix.block_n;
  for (int64_t column = 0; column < columns; ++index) {
    float number[kLanes];
    DecodeNumbers(type, row + index * bytes, 1, gain, number);
    const int64_t end = std::min((index + 1) * matrix.block_n - first_column, columns);
    // What this writes past `end` is written again for the next block, or is padding.
    for (; column < end; column += kLanes) Store(to + column, Splat<Floats>(number[0]));
    column = end;
  }
}

// y = sums * expert scale + bias, from a panel's sums of shape [strips, rows, kStrip].
inline void Finish(const Matrix& matrix, const float* sums, int64_t rows, int64_t first_column,
                   int64_t columns, float* y) {
  const float scale = matrix.expert_scale ? *matrix.expert_scale : 1;
  for (int64_t column = first_column; column < first_column + columns; column += kStrip) {
    const int64_t width = std::min(kStrip, first_column + columns - column);
    float bias[kStrip] = {};
    if (matrix.bias) {
      const std::byte* from = matrix.bias + column * Bits(matrix.bias_type) / 8;
      DecodeNumbers(matrix.bias_type, from, width, 1, bias);
    }
    for (int64_t row = 0; row < rows; ++row, sums += kStrip) {
      float* to = y + row * matrix.n + column;
      int64_t i = 0;
      for (; i + kLanes <= width; i += kLanes) {
        Store(to + i, Load<Floats>(sums + i) * scale + Load<Floats>(bias + i));
      }
      for (; i < width; ++i) to[i] = sums[i] * scale + bias[i];
    }
  }
}

// The members of `Product`, for the arithmetic A.
template <class A>
class ProductOf {
  using D = typename A::Decoder;
  using Row = typename A::Row;
  static constexpr int64_t kCellRows = A::kStep / D::kInputs;
  static constexpr int64_t kCellBytes = BytesPerCell(D::kElement);
  static constexpr int64_t kStripBytes = kStrip * kCellBytes;

 public:
  static Product Get() { return {RowBytes, Encode, Multiply}; }

 private:
  static int64_t RowBytes(const Matrix& matrix) {
    int64_t bytes = 0;
    for (Segment<A::kStep> segment(matrix); segment.exists(); segment.Next()) bytes += sizeof(Row);
    return bytes;
  }

  // Encoded rows are laid out as [segments, rows].
  static bool Encode(const Matrix& matrix, const float* x, int64_t row, int64_t rows,
                     std::byte* encoded) {
    Row* to = reinterpret_cast<Row*>(encoded) + row;
    bool held = true;
    for (Segment<A::kStep> segment(matrix); segment.exists(); segment.Next(), to += rows) {
      const float* inputs = x + segment.begin();
      float padded[A::kStep];
      if (segment.end() - segment.begin() < A::kStep) {
        std::fill_n(padded, A::kStep, 0.0F);
        std::copy(inputs, x + segment.end(), padded + segment.begin() % A::kStep);
        inputs = padded;
      }
      held &= A::Encode(inputs, *to);
    }
    return held;
  }

  static void Multiply(const Matrix& matrix, const std::byte* encoded, int64_t rows,
                       int64_t first_column, int64_t columns, float* y) {
    alignas(kCacheLine) float sums[kPanelSums];  // [strips, rows, kStrip]
    alignas(kCacheLine) float scales[kPanelColumns + kLanes];
    alignas(kCacheLine) float zeros[kPanelColumns + kLanes];
    const int64_t padded = RoundUp(columns, kStrip);
    std::fill_n(sums, rows * padded, 0.0F);
    std::fill(scales + columns, scales + padded, 0.0F);
    std::fill(zeros + columns, zeros + padded, 0.0F);

    const int64_t stride = matrix.n * kCellBytes;
    const Row* x = reinterpret_cast<const Row*>(encoded);
    for (Segment<A::kStep> segment(matrix); segment.exists(); segment.Next(), x += rows) {
      if (matrix.scales && segment.starts_block()) {
        DecodeBlockRow(matrix, matrix.scale_type, matrix.scales, segment.block(), first_column,
                       columns, D::kGain, scales);
        if (const auto* points = reinterpret_cast<const std::byte*>(matrix.zero_points)) {
          DecodeBlockRow(matrix, Type::kInt8, points, segment.block(), first_column, columns, 1,
                         zeros);
        }
      }
      const int64_t first_row = segment.step_begin() / D::kInputs;
      const int64_t cell_rows = std::min(kCellRows, CeilDiv(matrix.k, D::kInputs) - first_row);
      const Weights weights = {matrix.codes + first_row * stride + first_column * kCellBytes,
                               stride, scales, matrix.zero_points ? zeros : nullptr};
      const int64_t whole = cell_rows == kCellRows ? columns / kStrip * kStrip : 0;
      AddStrips(weights, whole, x, rows, sums);
      for (int64_t column = whole; column < columns; column += kStrip) {
        AddEdge(weights.template From<D>(column), cell_rows, std::min(kStrip, columns - column), x,
                rows, sums + column * rows);
      }
    }
    Finish(matrix, sums, rows, first_column, columns, y);
  }

  // Adds one step to whole strips, and meanwhile fetches the same strips of the next step.
  [[gnu::noinline]] static void AddStrips(Weights weights, int64_t columns, const Row* __restrict x,
                                          int64_t rows, float* __restrict sums) {
    const auto sweep = [&](int64_t count) JMOE_LAMBDA {
      for (int64_t column = 0; column < columns; column += kStrip) {
        const Weights strip = weights.From<D>(column);
        JMOE_UNROLL
        for (int64_t row = 0; row < kCellRows; ++row) {
          Prefetch(strip.At<D>(kCellRows + row, 0), kStripBytes);
        }
        for (int64_t part = 0; part < kStrip; part += kVectors * kLanes) {
          A::Add(strip.From<D>(part), x, count, sums + column * count + part);
        }
      }
    };
    // In decoding, most experts have one row or two. With a constant count they need no loop.
    if (A::kServesFewRows && rows == 1) {
      sweep(1);
    } else if (A::kServesFewRows && rows == 2) {
      sweep(2);
    } else {
      sweep(rows);
    }
  }

  // A strip that passes the edge of the matrix is read from a copy, padded with zeros.
  static void AddEdge(Weights weights, int64_t cell_rows, int64_t columns, const Row* x,
                      int64_t rows, float* sums) {
    std::byte copy[kCellRows * kStripBytes] = {};
    for (int64_t row = 0; row < cell_rows; ++row) {
      std::memcpy(copy + row * kStripBytes, weights.At<D>(row, 0), columns * kCellBytes);
    }
    AddStrips({copy, kStripBytes, weights.scales, weights.zeros}, kStrip, x, rows, sums);
  }
};

}  // namespace
}  // namespace jmoe
