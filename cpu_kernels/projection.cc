#include "projection.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

namespace jmoe {
namespace {

constexpr int64_t kAlignment = 64;
// From this many rows a tile on average, multiplying takes longer than decoding.
constexpr int64_t kManyRows = 8;

std::atomic<int64_t> held_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;

bool HasManyRows(const std::vector<Wave>& waves) {
  int64_t surplus = 0;
  for (const Wave& wave : waves) {
    for (const Tile& tile : wave.tiles) surplus += tile.rows - kManyRows;
  }
  return surplus >= 0;
}

// Whether one product encodes a row in the same way for both.
bool CutsRowsAlike(const Matrix& a, const Matrix& b) {
  return a.block_k == b.block_k && a.permutation == nullptr && b.permutation == nullptr;
}

}  // namespace

std::vector<Wave> CutIntoWaves(const std::vector<int64_t>& bounds, int64_t first_expert,
                               int64_t threads) {
  const int64_t most_rows = std::clamp<int64_t>(32 * threads, 256, 2048);
  std::vector<Wave> waves;
  for (size_t group = 0; group + 1 < bounds.size(); ++group) {
    const int64_t end = bounds[group + 1];
    for (int64_t row = bounds[group]; row < end;) {
      const int64_t rows = CeilDiv(end - row, CeilDiv(end - row, kPanelRows));  // Equal tiles
      if (waves.empty() || waves.back().rows + rows > most_rows) waves.push_back({row, 0, {}});
      Wave& wave = waves.back();
      wave.tiles.push_back({first_expert + static_cast<int64_t>(group), wave.rows, rows});
      wave.rows += rows;
      row += rows;
    }
  }
  return waves;
}

int64_t MostRows(const std::vector<Wave>& waves) {
  int64_t most = 0;
  for (const Wave& wave : waves) most = std::max(most, wave.rows);
  return most;
}

Scratch::Scratch(int64_t bytes)
    : bytes_(bytes), allocation_(::operator new(bytes + kAlignment)), start_(allocation_) {
  size_t space = bytes + kAlignment;
  std::align(kAlignment, bytes, start_, space);
  const int64_t held = held_bytes += bytes;
  if (held > peak_bytes) peak_bytes = held;
}

Scratch::~Scratch() {
  held_bytes -= bytes_;
  ::operator delete(allocation_);
}

int64_t Scratch::TakePeak() { return peak_bytes.exchange(0); }

Projection::Projection(const Matrix& stack, const Settings& settings,
                       const std::vector<Wave>& waves, const Projection* sibling)
    : stack_(stack),
      product_(settings.kernels.choose_product(stack, settings.exact, HasManyRows(waves))),
      exact_product_(settings.kernels.choose_product(stack, /*exact=*/true, /*many_rows=*/false)),
      row_bytes_(product_.row_bytes(stack)),
      borrows_rows_(sibling != nullptr && sibling->product_.multiply == product_.multiply &&
                    CutsRowsAlike(sibling->stack_, stack)),
      rows_(borrows_rows_ ? sibling->rows_ : std::make_shared<Rows>(MostRows(waves), row_bytes_)) {}

void Projection::SetRow(const Tile& tile, int64_t row, const float* x) {
  if (borrows_rows_) return;
  std::vector<float> permuted;
  if (stack_.permutation) {
    const int32_t* order = stack_.At(tile.expert).permutation;
    permuted.resize(stack_.k);
    for (int64_t i = 0; i < stack_.k; ++i)
      permuted[i] = x[std::clamp<int64_t>(order[i], 0, stack_.k - 1)];
    x = permuted.data();
  }
  std::byte* encoded = rows_->encoded.as<std::byte>() + tile.first_row * row_bytes_;
  std::vector<std::byte>& exact = rows_->exact[row];
  exact.clear();
  if (!product_.encode(stack_, x, row - tile.first_row, tile.rows, encoded)) {
    exact.resize(exact_product_.row_bytes(stack_));
    exact_product_.encode(stack_, x, 0, 1, exact.data());
  }
}

void Projection::AddPanels(const Wave& wave, int64_t least_tasks, float* y,
                           std::vector<Panel>& panels) const {
  const int64_t strips = CeilDiv(stack_.n, kStrip);
  const int64_t least_panels = CeilDiv(least_tasks, static_cast<int64_t>(wave.tiles.size()));
  for (const Tile& tile : wave.tiles) {
    const int64_t most_strips = std::min(kPanelSums / tile.rows, kPanelColumns) / kStrip;
    const int64_t count = std::min(std::max(CeilDiv(strips, most_strips), least_panels), strips);
    for (int64_t panel = 0; panel < count; ++panel) {
      const int64_t first = strips * panel / count * kStrip;
      const int64_t end = std::min(strips * (panel + 1) / count * kStrip, stack_.n);
      panels.push_back({this, &tile, first, end - first, y + tile.first_row * stack_.n});
    }
  }
}

Stage Projection::Multiplying(std::vector<Panel> panels) {
  const auto tasks = static_cast<int64_t>(panels.size());
  return {tasks,
          [panels = std::move(panels)](int64_t i) { panels[i].projection->Multiply(panels[i]); }};
}

void Projection::Multiply(const Panel& panel) const {
  const Tile& tile = *panel.tile;
  const Matrix matrix = stack_.At(tile.expert);
  const std::byte* encoded = rows_->encoded.as<std::byte>() + tile.first_row * row_bytes_;
  product_.multiply(matrix, encoded, tile.rows, panel.first_column, panel.columns, panel.y);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const std::vector<std::byte>& exact = rows_->exact[tile.first_row + row];
    if (exact.empty()) continue;
    exact_product_.multiply(matrix, exact.data(), 1, panel.first_column, panel.columns,
                            panel.y + row * matrix.n);
  }
}

}  // namespace jmoe
