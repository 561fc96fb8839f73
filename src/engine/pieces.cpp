#include "engine/pieces.h"

#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>
#include <rankone/potentials.h>

#include <algorithm>
#include <cmath>

#include "engine/distributed/sharding.h"

namespace rankone::engine {
namespace {

double shape_factor(ShapeFactor kind, double outputs, double inputs) {
  switch (kind) {
    case ShapeFactor::Original:
      return std::sqrt(std::max(1.0, outputs / inputs));
    case ShapeFactor::MatchRmsAdamW:
      return 0.2 * std::sqrt(std::max(outputs, inputs));
    case ShapeFactor::SpectralUnclamped:
      return std::sqrt(outputs / inputs);
    default:
      return 1;
  }
}

}  // namespace

at::IntArrayRef whole_sizes(const Weight& slot) {
  const bool is_shard = slot.sharding && !slot.sharding->is_replicated();
  return is_shard ? at::IntArrayRef(slot.sharding->sizes) : slot.param.sizes();
}

Stacking stacking_of(at::IntArrayRef sizes, Layout layout) {
  if (sizes.empty()) return {1, 1, 1};
  if (layout == Layout::Stack && sizes.size() > 2) {
    return {c10::multiply_integers(sizes.slice(0, sizes.size() - 2)), sizes[sizes.size() - 2],
            sizes.back()};
  }
  return {1, sizes[0], c10::multiply_integers(sizes.slice(1))};
}

bool is_elementwise(const Rule& rule) {
  return rule.is_adam() || dynamic_cast<const potentials::L1*>(rule.potential.get()) != nullptr;
}

Piece Piece::flattened() const {
  Piece flat = *this;
  if (is_dense()) {
    flat.rows = 1;
    flat.columns = flat.pitch = elements();
  }
  return flat;
}

Piece Piece::outputs(int64_t first, int64_t count, bool transposed) const {
  Piece part = *this;
  part.offset += transposed ? first : first * pitch;
  if (!transposed) part.place_shift += first * place_skip;
  (transposed ? part.columns : part.rows) = count;
  return part;
}

at::Tensor Piece::view(const at::Tensor& whole) const {
  return whole.as_strided({rows, columns}, {pitch, 1}, whole.storage_offset() + offset);
}

void append_pieces(const Weight& slot, const Group& group, size_t rule,
                   std::vector<Piece>& pieces) {
  append_pieces(slot, group, rule, stacking_of(slot.param.sizes(), group.layout), pieces);
}

void append_pieces(const Weight& slot, const Group& group, size_t rule, const Stacking& stacking,
                   std::vector<Piece>& pieces) {
  const auto [count, rows, columns] = stacking;
  const int64_t outputs = group.transposed ? columns : rows;
  const int64_t inputs = group.transposed ? rows : columns;
  const auto parts = group.split.empty() ? std::span(&outputs, 1) : std::span(group.split);
  int64_t block = 0;
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    const Piece whole{&slot, matrix * rows * columns, rows, columns, columns, 0, 1};
    int64_t first = 0;
    for (size_t part = 0; part < parts.size(); first += parts[part++], ++block) {
      Piece piece = whole.outputs(first, parts[part], group.transposed);
      if (piece.elements() == 0 || (group.rules.size() > 1 && part != rule)) continue;
      piece.block = block;
      piece.shape_factor =
          shape_factor(group.rules[rule].shape_factor, static_cast<double>(parts[part]),
                       static_cast<double>(inputs));
      pieces.push_back(piece);
    }
  }
}

std::vector<Piece> row_blocks(std::span<const Piece> pieces, const potentials::SplitNuclear& split,
                              bool transposed) {
  std::vector<Piece> blocks;
  for (const Piece& piece : pieces) {
    const int64_t outputs = transposed ? piece.columns : piece.rows;
    const int64_t height = outputs / split.blocks_for(outputs);
    for (int64_t first = 0; first < outputs; first += height) {
      blocks.push_back(piece.outputs(first, height, transposed));
    }
  }
  return blocks;
}

at::Tensor scalings_of(std::span<const Piece> pieces, at::Tensor WholeScalings::* which) {
  std::vector<at::Tensor> scalings;
  for (const Piece& piece : pieces) scalings.push_back(piece.scalings->*which);
  return at::stack(scalings);
}

std::vector<std::span<const Piece>> batches_of(std::span<Piece> pieces, int64_t most_elements) {
  // Largest first, so that scratch memory is allocated once.
  std::ranges::stable_sort(pieces, std::greater{}, [&](const Piece& piece) {
    return std::pair(piece.elements(), piece.shape());
  });
  std::vector<std::span<const Piece>> batches;
  while (!pieces.empty()) {
    const auto other = std::ranges::find_if(
        pieces, [&](const Piece& piece) { return piece.shape() != pieces.front().shape(); });
    const int64_t alike = other - pieces.begin();
    const int64_t most = std::max<int64_t>(1, most_elements / pieces.front().elements());
    // Equal batches: a last one of a single matrix would leave most of a device idle.
    const int64_t count = (alike + most - 1) / most;
    for (int64_t i = 0; i < count; ++i) {
      batches.emplace_back(pieces.begin() + (alike * i / count),
                           pieces.begin() + (alike * (i + 1) / count));
    }
    pieces = pieces.subspan(alike);
  }
  return batches;
}

Draws draws_of(std::span<const Piece> pieces) {
  Draws draws;
  std::vector<at::Tensor> steps;
  for (const Piece& piece : pieces) {
    steps.push_back(piece.slot->step);
    draws.index.push_back(piece.slot->index);
    draws.block.push_back(piece.block);
  }
  draws.step = at::stack(steps).add_(1);
  return draws;
}

int64_t Job::most_elements(int64_t copies) const {
  return kScratchCapBytes / copies / static_cast<int64_t>(first_slot().momentum.element_size());
}

}  // namespace rankone::engine
