#include "engine/distributed/exchange.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <deque>
#include <numeric>
#include <utility>

namespace rankone::engine::distributed {
namespace {

/// One side of an all-to-all: a stretch for each rank, which is filled or read from its start.
class Mailbox {
 public:
  explicit Mailbox(int ranks) : sizes_(ranks), next_(ranks) {}

  void reserve(int rank, int64_t elements) { sizes_[rank] += elements; }
  int64_t elements() const { return std::reduce(sizes_.begin(), sizes_.end()); }

  void open(at::Tensor buffer) {
    buffer_ = std::move(buffer);
    std::exclusive_scan(sizes_.begin(), sizes_.end(), next_.begin(), int64_t{0});
  }

  at::Tensor next(const Shard& shard) {
    const int64_t first = next_[shard.rank];
    next_[shard.rank] += shard.elements();
    return buffer_.narrow(0, first, shard.elements()).view({shard.rows.count, shard.columns.count});
  }

  const at::Tensor& buffer() const { return buffer_; }

  Collectives::Wait send_to(const Mailbox& inbox, Collectives& ranks) const {
    return ranks.all_to_all(buffer_, sizes_, inbox.buffer_, inbox.sizes_);
  }

 private:
  std::vector<int64_t> sizes_;
  std::vector<int64_t> next_;
  at::Tensor buffer_;
};

at::Tensor rectangle(const at::Tensor& whole, const Shard& shard) {
  return whole.narrow(0, shard.rows.first, shard.rows.count)
      .narrow(1, shard.columns.first, shard.columns.count);
}

/// Of a shard's copies, the owner is sent the one in its own replica, which is the nearest.
bool is_source(const Shard& shard, const SharedMatrix& matrix) {
  return shard.copy == matrix.copy_on(matrix.owner);
}

int64_t held_elements(const SharedMatrix& matrix) {
  int64_t elements = 0;
  for (const Matrix& local : matrix.locals) elements += local.elements();
  return elements;
}

/// Runs a stage on this rank's shards, whose values lie in `packed` one after another.
void run_over(const Matrices& matrices, void (Path::*stage)(Batch, const at::Tensor&),
              const at::Tensor& packed) {
  int64_t first = 0;
  for_each_batch(locals_of(matrices), [&](Path& path, Batch batch) {
    const int64_t count = std::ssize(batch) * batch[0].elements();
    (path.*stage)(batch,
                  packed.narrow(0, first, count).view({-1, batch[0].rows, batch[0].columns}));
    first += count;
  });
}

/// One bucket's three stages. Each leaves a collective under way for the next to wait for.
class BucketStep {
 public:
  explicit BucketStep(const Bucket& bucket)
      : bucket_(bucket),
        ranks_(bucket.matrices.front()->ranks()),
        options_(bucket.matrices.front()->job->options) {}

  void send_look_aheads() {
    const c10::DeviceGuard guard(options_.device());
    const int self = ranks_.rank();
    Mailbox outbox(ranks_.size());
    Matrices sent;
    Matrices kept;
    for (SharedMatrix* matrix : held()) {
      const bool is_sent = matrix->copy_on(self) == matrix->copy_on(matrix->owner);
      (is_sent ? sent : kept).push_back(matrix);
      if (is_sent) outbox.reserve(matrix->owner, held_elements(*matrix));
    }
    for (const SharedMatrix* matrix : owned()) {
      for (const Shard& shard : matrix->shards) {
        if (is_source(shard, *matrix)) inbox_.reserve(shard.rank, shard.elements());
      }
    }
    outbox.open(at::empty({outbox.elements()}, options_));
    run_over(sent, &Path::look_ahead, outbox.buffer());
    // Where every owner holds its matrices whole, it has only written to itself.
    if (std::ranges::any_of(bucket_.matrices, &SharedMatrix::is_cut)) {
      inbox_.open(at::empty({inbox_.elements()}, options_));
      start(outbox);
    } else {
      inbox_.open(outbox.buffer());
    }
    // Every copy keeps its momentum.
    for_each_batch(locals_of(kept), [&](Path& path, Batch batch) {
      path.look_ahead(batch,
                      at::empty({std::ssize(batch), batch[0].rows, batch[0].columns}, options_));
    });
  }

  void send_directions(FirstError& failure) {
    const c10::DeviceGuard guard(options_.device());
    Mailbox outbox = outbox_of_round();
    finish();
    direct(outbox, failure);
    start_round(outbox);
  }

  void apply_directions() {
    const c10::DeviceGuard guard(options_.device());
    while (true) {
      finish();
      run_over(served(), &Path::apply, inbox_.buffer());
      inbox_ = Mailbox(ranks_.size());
      if (++round_ == bucket_.rounds) return;
      Mailbox outbox = outbox_of_round();
      post(owned(), directions_, outbox);
      start_round(outbox);
    }
  }

 private:
  Matrices held() const { return select(bucket_.matrices, &SharedMatrix::is_held); }

  Matrices owned() const {
    return select(bucket_.matrices,
                  [&](const SharedMatrix& matrix) { return matrix.owner == ranks_.rank(); });
  }

  /// Each owner begins with its own copy, so that every rank has as much to receive in a round.
  bool is_in_round(const SharedMatrix& matrix, int copy) const {
    const int later = (copy - matrix.copy_on(matrix.owner) + matrix.copies) % matrix.copies;
    return later / bucket_.copies_a_round == round_;
  }

  /// The matrices whose directions reach this rank in this round.
  Matrices served() const {
    return select(held(), [&](const SharedMatrix& matrix) {
      return is_in_round(matrix, matrix.copy_on(ranks_.rank()));
    });
  }

  at::TensorOptions wire() const { return options_.dtype(bucket_.direction_dtype); }

  Mailbox outbox_of_round() const {
    Mailbox outbox(ranks_.size());
    for (const SharedMatrix* matrix : owned()) {
      for (const Shard& shard : matrix->shards) {
        if (is_in_round(*matrix, shard.copy)) outbox.reserve(shard.rank, shard.elements());
      }
    }
    outbox.open(at::empty({outbox.elements()}, wire()));
    return outbox;
  }

  void start_round(const Mailbox& outbox) {
    inbox_ = Mailbox(ranks_.size());
    for (const SharedMatrix* matrix : served()) {
      inbox_.reserve(matrix->owner, held_elements(*matrix));
    }
    inbox_.open(at::empty({inbox_.elements()}, wire()));
    start(outbox);
  }

  void start(const Mailbox& outbox) {
    in_flight_ = outbox.buffer();
    wait_ = outbox.send_to(inbox_, ranks_);
  }

  void finish() {
    if (wait_) std::exchange(wait_, nullptr)();
    in_flight_.reset();
  }

  at::Tensor assemble(const SharedMatrix& matrix) {
    if (!matrix.is_cut()) {
      return inbox_.next(*std::ranges::find(matrix.shards, matrix.owner, &Shard::rank));
    }
    const at::Tensor whole = at::empty({matrix.whole.rows, matrix.whole.columns}, options_);
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> received;
    for (const Shard& shard : matrix.shards) {
      if (!is_source(shard, matrix)) continue;
      targets.push_back(rectangle(whole, shard));
      received.push_back(inbox_.next(shard));
    }
    at::_foreach_copy_(targets, received);
    return whole;
  }

  /// Finds the directions of the matrices that this rank owns, and posts them for the first round.
  void direct(Mailbox& outbox, FirstError& failure) {
    const Matrices mine = owned();
    auto next = mine.begin();
    for_each_batch(wholes_of(mine), [&](Path& path, Batch batch) {
      const std::span matrices(next, batch.size());
      next += std::ssize(batch);
      std::vector<at::Tensor> look_aheads;
      for (const SharedMatrix* matrix : matrices) look_aheads.push_back(assemble(*matrix));
      at::Tensor found;
      failure.attempt([&] { found = path.directions(batch, look_aheads); });
      if (!found.defined()) {
        found = at::zeros({std::ssize(batch), batch[0].rows, batch[0].columns}, wire());
      }
      post(matrices, found.unbind(), outbox);
      if (bucket_.rounds == 1) return;
      for (const at::Tensor& kept : found.to(wire(), false, /*copy=*/true).unbind()) {
        directions_.push_back(kept);
      }
    });
  }

  void post(std::span<SharedMatrix* const> matrices, at::TensorList directions,
            Mailbox& outbox) const {
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> rectangles;
    for (size_t i = 0; i < matrices.size(); ++i) {
      for (const Shard& shard : matrices[i]->shards) {
        if (!is_in_round(*matrices[i], shard.copy)) continue;
        targets.push_back(outbox.next(shard));
        rectangles.push_back(rectangle(directions[i], shard));
      }
    }
    if (!targets.empty()) at::_foreach_copy_(targets, rectangles);
  }

  const Bucket& bucket_;
  Collectives& ranks_;
  at::TensorOptions options_;
  Mailbox inbox_{ranks_.size()};
  int round_ = 0;
  std::vector<at::Tensor> directions_;  ///< Of the owned matrices, if there are later rounds.
  at::Tensor in_flight_;
  Collectives::Wait wait_;
};

}  // namespace

void exchange(const std::vector<Bucket>& buckets, c10::function_ref<void()> other_work,
              FirstError& failure) {
  // The oldest has directions on their way back, and the newest look-aheads on their way out.
  std::deque<BucketStep> under_way;
  under_way.emplace_back(buckets.front()).send_look_aheads();
  other_work();
  for (size_t position = 0; position < buckets.size(); ++position) {
    BucketStep& current = under_way.back();
    if (position + 1 < buckets.size()) {
      under_way.emplace_back(buckets[position + 1]).send_look_aheads();
    }
    current.send_directions(failure);
    if (position > 0) {
      under_way.front().apply_directions();
      under_way.pop_front();
    }
  }
  under_way.front().apply_directions();
}

}  // namespace rankone::engine::distributed
