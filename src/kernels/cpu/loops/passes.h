#pragma once

#include <ATen/cpu/vec/functional.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "kernels/cpu/loops/vector.h"
#include "kernels/rounding.h"

namespace rankone::kernels::cpu::CPU_CAPABILITY {

/// Arrays of another dtype are converted this many elements at a time, so that they stay in L1.
inline constexpr int64_t kSlice = 1024;

template <class From, class To>
void convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<To, float> && sizeof(From) == 2) {
    int64_t i = 0;
    for (; i + Vector<From>::size() <= count; i += Vector<From>::size()) {
      const auto [low, high] = at::vec::convert_to_float<From>(Vector<From>::loadu(from + i));
      low.store(to + i);
      high.store(to + i + kLanes<float>);
    }
    for (; i < count; ++i) to[i] = static_cast<float>(from[i]);
  } else if constexpr (std::is_same_v<From, float> && sizeof(To) == 2) {
    int64_t i = 0;
    for (; i + Vector<To>::size() <= count; i += Vector<To>::size()) {
      at::vec::convert_from_float<To>(Vector<float>::loadu(from + i),
                                      Vector<float>::loadu(from + i + kLanes<float>))
          .store(to + i);
    }
    for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }
}

/// A slice of an array, seen as T: in place if it is stored as T, and otherwise through a copy.
template <class T>
class Slice {
 public:
  Slice(const void* array, Dtype dtype, int64_t offset, int64_t count)
      : array_(const_cast<void*>(array)), dtype_(dtype), offset_(offset), count_(count) {}

  T* data() { return is_native() ? static_cast<T*>(array_) + offset_ : copy_; }
  void load() {
    with_foreign([&](const auto* stored) { convert(stored, copy_, count_); });
  }
  void store() {
    with_foreign([&](auto* stored) { convert(copy_, stored, count_); });
  }

 private:
  bool is_native() const { return std::is_same_v<T, double> || dtype_ == Dtype::Float32; }

  template <class Function>
  void with_foreign(const Function& function) {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype_ == Dtype::BFloat16) function(static_cast<c10::BFloat16*>(array_) + offset_);
      if (dtype_ == Dtype::Float16) function(static_cast<c10::Half*>(array_) + offset_);
      if (dtype_ == Dtype::Float64) function(static_cast<double*>(array_) + offset_);
    }
  }

  alignas(64) T copy_[kSlice];
  void* array_;
  Dtype dtype_;
  int64_t offset_;
  int64_t count_;
};

/// Runs the pass on `count` elements from `i` on, at most a vector, and returns what it packs.
template <Pass kPass, class T>
RANKONE_INLINE Vector<T> run_vector(const Element<T*>& arrays, const Factors<T>& factors, int64_t i,
                                    int64_t count) {
  using V = Vector<T>;
  using Uses = Access<kPass>;
  Element<V> e;
  if constexpr (Uses::kUpdatesWeight) e.weight = V::loadu(arrays.weight + i, count);
  if constexpr (Uses::kReadsGrad) e.grad = V::loadu(arrays.grad + i, count);
  if constexpr (Uses::kReadsMomentum) e.momentum = V::loadu(arrays.momentum + i, count);
  if constexpr (Uses::kUpdatesSecondMoment) {
    e.second_moment = V::loadu(arrays.second_moment + i, count);
  }
  if constexpr (Uses::kReadsPacked) e.packed = V::loadu(arrays.packed + i, count);
  run_element<kPass>(e, factors);
  if constexpr (Uses::kUpdatesWeight) e.weight.store(arrays.weight + i, count);
  if constexpr (Uses::kWritesMomentum) e.momentum.store(arrays.momentum + i, count);
  if constexpr (Uses::kUpdatesSecondMoment) e.second_moment.store(arrays.second_moment + i, count);
  if constexpr (Uses::kWritesPacked) e.packed.store(arrays.packed + i, count);
  return e.packed;
}

/// The arrays and factors come by value, so that the stores cannot alias them.
template <Pass kPass, class T>
void run_arrays(const Element<T*> arrays, const Factors<T> factors, int64_t count,
                SquareSum<double>& sum) {
  using V = Vector<T>;
  // Short partial sums keep the rounding error of a norm near one unit in the last place.
  constexpr int64_t kPartial = 16 * kLanes<T>;
  const int64_t whole = count - (count % kLanes<T>);
  auto lanes = SquareSum<V>::zero();
  for (int64_t begin = 0; begin < whole; begin += kPartial) {
    auto partial = SquareSum<V>::zero();
    const int64_t end = smaller(begin + kPartial, whole);
    for (int64_t i = begin; i < end; i += kLanes<T>) {
      const V packed = run_vector<kPass>(arrays, factors, i, kLanes<T>);
      if constexpr (Access<kPass>::kMeasures) partial.template add_square<T>(packed);
    }
    if constexpr (Access<kPass>::kMeasures) lanes.add(partial);
  }
  if (whole < count) {
    const V packed = run_vector<kPass>(arrays, factors, whole, count - whole);
    lanes.template add_square<T>(V::set(V(0), packed, count - whole));
  }
  if constexpr (Access<kPass>::kMeasures) add_lanes(lanes, sum);
}

template <Pass kPass, class T>
void run_slice(const Block& block, const PassArguments& arguments, const Factors<T>& factors,
               Run run, SquareSum<double>& sum) {
  using Uses = Access<kPass>;
  Slice<T> weight(block.weight, arguments.weight_dtype, run.offset, run.count);
  Slice<T> grad(block.grad, arguments.grad_dtype, run.offset, run.count);
  Slice<T> packed(arguments.packed, arguments.packed_dtype, run.packed_offset, run.count);
  Element<T*> arrays{weight.data(), grad.data(), static_cast<T*>(block.momentum) + run.offset,
                     nullptr, nullptr};
  if constexpr (Uses::kUpdatesSecondMoment) {
    arrays.second_moment = static_cast<T*>(block.second_moment) + run.offset;
  }
  if constexpr (Uses::kReadsPacked || Uses::kWritesPacked) arrays.packed = packed.data();

  if constexpr (Uses::kUpdatesWeight) weight.load();
  if constexpr (Uses::kReadsGrad) grad.load();
  if constexpr (Uses::kReadsPacked) packed.load();
  run_arrays<kPass>(arrays, factors, run.count, sum);
  if constexpr (Uses::kWritesPacked) packed.store();
  if constexpr (Uses::kUpdatesWeight && std::is_same_v<T, float>) {
    round_weights(arrays.weight, static_cast<int>(run.count), arguments, factors.rounding_key,
                  run.offset + run.place_shift);
    weight.store();
  }
}

template <class T>
void run_pass(Pass pass, const Block& block, const PassArguments& arguments,
              const Factors<T>& factors, Run run, SquareSum<double>& sum) {
  with_pass(pass, [&](auto constant) {
    for (int64_t done = 0; done < run.count; done += kSlice) {
      const Run slice{run.offset + done, run.packed_offset + done,
                      smaller(kSlice, run.count - done), run.place_shift};
      run_slice<constant()>(block, arguments, factors, slice, sum);
    }
  });
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
