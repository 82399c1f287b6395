// One grouped matmul over a bounded number of rows, cut into tasks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels.h"
#include "team.h"

namespace jmoe {

// How a call computes.
struct Settings {
  const Kernels& kernels;
  bool exact;  // Float32 arithmetic throughout
  Team team;
};

// Up to kPanelRows consecutive rows of one expert.
struct Tile {
  int64_t expert;
  int64_t first_row;
  int64_t rows;
};

// Consecutive rows that go through all stages together. Their number bounds the scratch memory.
struct Wave {
  int64_t first_row = 0;  // Among all rows. Those of its tiles count from here.
  int64_t rows = 0;
  std::vector<Tile> tiles;
};

// Rows bounds[g] to bounds[g + 1] belong to expert first_expert + g.
std::vector<Wave> CutIntoWaves(const std::vector<int64_t>& bounds, int64_t first_expert,
                               int64_t threads);

// Uninitialized memory, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(start_);
  }

  // The most bytes that were held at once since this was last asked.
  static int64_t TakePeak();

 private:
  int64_t bytes_;
  void* allocation_;
  void* start_;
};

// A stack of matrices, and a wave's rows encoded for it.
class Projection {
 public:
  // `sibling`, if any, gets the same rows. Where it can, this then uses the sibling's encoding.
  Projection(const Matrix& stack, const Settings& settings, const std::vector<Wave>& waves,
             const Projection* sibling = nullptr);

  // Takes x[k] as a row of the wave. Threads may set different rows at once.
  void SetRow(const Tile& tile, int64_t row, const float* x);

  // Adds the tasks that multiply the wave's rows into y[wave.rows, n].
  struct Panel {
    const Projection* projection;
    const Tile* tile;
    int64_t first_column;
    int64_t columns;
    float* y;
  };
  void AddPanels(const Wave& wave, int64_t least_tasks, float* y, std::vector<Panel>& panels) const;

  static Stage Multiplying(std::vector<Panel> panels);

 private:
  struct Rows {
    explicit Rows(int64_t count, int64_t bytes_each) : encoded(count * bytes_each), exact(count) {}
    Scratch encoded;
    // Empty, but for rows that only the exact product can encode, such as those with an infinity.
    std::vector<std::vector<std::byte>> exact;
  };

  void Multiply(const Panel& panel) const;

  Matrix stack_;
  Product product_;
  Product exact_product_;
  int64_t row_bytes_;
  bool borrows_rows_;
  std::shared_ptr<Rows> rows_;
};

int64_t MostRows(const std::vector<Wave>& waves);

}  // namespace jmoe
