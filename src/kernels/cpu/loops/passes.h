#pragma once

#include <ATen/cpu/vec/functional.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "kernels/cpu/loops/narrow.h"

namespace rankone::kernels::cpu::CPU_CAPABILITY {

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

/// Weights and momentum are each a PlainArray or a BFloat16Array.
template <class T, class Weights, class Momentum>
struct Arrays {
  Weights weight, grad;
  Momentum momentum;
  PlainArray<T> second_moment, packed;
};

/// Runs the pass on `count` elements from `i` on, at most a vector, and returns what it packs.
template <Pass kPass, class T, class AnyArrays>
RANKONE_INLINE Vector<T> run_vector(AnyArrays& arrays, const Factors<T>& factors, int64_t i,
                                    int64_t count) {
  using Uses = Access<kPass>;
  if constexpr (Uses::kUpdatesWeight) fetch_ahead(arrays.weight.data + i);
  if constexpr (Uses::kReadsGrad) fetch_ahead(arrays.grad.data + i);
  if constexpr (Uses::kReadsMomentum) fetch_ahead(arrays.momentum.data + i);
  if constexpr (Uses::kUpdatesSecondMoment) fetch_ahead(arrays.second_moment.data + i);
  if constexpr (Uses::kReadsPacked || Uses::kWritesPacked) fetch_ahead(arrays.packed.data + i);
  Element<Vector<T>> e;
  if constexpr (Uses::kUpdatesWeight) e.weight = arrays.weight.load(i, count);
  if constexpr (Uses::kReadsGrad) e.grad = arrays.grad.load(i, count);
  if constexpr (Uses::kReadsMomentum) e.momentum = arrays.momentum.load(i, count);
  if constexpr (Uses::kUpdatesSecondMoment) e.second_moment = arrays.second_moment.load(i, count);
  if constexpr (Uses::kReadsPacked) e.packed = arrays.packed.load(i, count);
  run_element<kPass>(e, factors);
  if constexpr (Uses::kUpdatesWeight) arrays.weight.store(e.weight, i, count);
  if constexpr (Uses::kWritesMomentum) arrays.momentum.store(e.momentum, i, count);
  if constexpr (Uses::kUpdatesSecondMoment) arrays.second_moment.store(e.second_moment, i, count);
  if constexpr (Uses::kWritesPacked) arrays.packed.store(e.packed, i, count);
  return e.packed;
}

/// The arrays and factors are copied, so that the stores cannot alias them.
template <Pass kPass, class T, class AnyArrays>
void run_arrays(const AnyArrays& given, const Factors<T>& given_factors, int64_t count,
                SquareSum<double>& sum) {
  using V = Vector<T>;
  AnyArrays arrays = given;
  const Factors<T> factors = given_factors;
  // Short partial sums keep the rounding error of a norm near one unit in the last place.
  constexpr int64_t kPartial = Access<kPass>::kMeasures ? 16 * kLanes<T> : kSlice;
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

/// Calls `function` with the slice's weight and gradient. bfloat16 stays where it is, so that the
/// work of rounding hides behind the wait for memory.
template <Pass kPass, class T, class Function>
RANKONE_INLINE void with_weights(const Block& block, const PassArguments& arguments, uint64_t key,
                                 Run run, const Function& function) {
  using Uses = Access<kPass>;
  const int64_t place = run.offset + run.place_shift;
  if constexpr (std::is_same_v<T, float>) {
    const bool rounds = arguments.weight_dtype == Dtype::BFloat16 &&
                        arguments.stochastic_rounding && WeightNoise::covers(place, run.count);
    if ((rounds || !Uses::kUpdatesWeight) &&
        (arguments.grad_dtype == Dtype::BFloat16 || !Uses::kReadsGrad)) {
      const auto array = [&](const void* data) {
        return BFloat16Array<WeightNoise>{
            static_cast<uint16_t*>(const_cast<void*>(data)) + run.offset, {key, place}};
      };
      return function(array(block.weight), array(block.grad));
    }
  }
  Slice<T> weight(block.weight, arguments.weight_dtype, run.offset, run.count);
  Slice<T> grad(block.grad, arguments.grad_dtype, run.offset, run.count);
  if constexpr (Uses::kUpdatesWeight) weight.load();
  if constexpr (Uses::kReadsGrad) grad.load();
  function(PlainArray<T>{weight.data()}, PlainArray<T>{grad.data()});
  if constexpr (Uses::kUpdatesWeight && std::is_same_v<T, float>) {
    round_weights(weight.data(), static_cast<int>(run.count), arguments, key, place);
    weight.store();
  }
}

template <Pass kPass, class T, class Function>
RANKONE_INLINE void with_momentum(const Block& block, const PassArguments& arguments, Run run,
                                  const Function& function) {
  if constexpr (std::is_same_v<T, float> && Access<kPass>::kReadsMomentum) {
    const auto key = [&] { return key_of(block.momentum_stream, *block.steps_done + 1); };
    if (arguments.momentum_dtype == Dtype::BFloat16) {
      return function(
          BFloat16Array<MomentumNoise>{static_cast<uint16_t*>(block.momentum) + run.offset,
                                       {key(), run.offset + run.place_shift}});
    }
    if (arguments.momentum_dtype == Dtype::Int8) {
      alignas(64) float values[kSlice];
      load_int8(block, arguments.scale_run, run, values);
      const auto* second_moment = static_cast<const float*>(block.second_moment);
      if constexpr (kPass == Pass::AdamStep) {
        convert_adam_ratios<false>(values, second_moment + run.offset, run.count);
      }
      function(PlainArray<float>{values});
      if constexpr (kPass == Pass::AdamStep) {
        convert_adam_ratios<true>(values, second_moment + run.offset, run.count);
      }
      if (Access<kPass>::kWritesMomentum)
        store_int8(block, arguments.scale_run, run, values, key());
      return;
    }
  }
  function(PlainArray<T>{
      Access<kPass>::kReadsMomentum ? static_cast<T*>(block.momentum) + run.offset : nullptr});
}

template <Pass kPass, class T>
void run_slice(const Block& block, const PassArguments& arguments, const Factors<T>& factors,
               Run run, SquareSum<double>& sum) {
  using Uses = Access<kPass>;
  Slice<T> packed(arguments.packed, arguments.packed_dtype, run.packed_offset, run.count);
  PlainArray<T> second_moment{}, directions{};
  if constexpr (Uses::kUpdatesSecondMoment) {
    second_moment.data = static_cast<T*>(block.second_moment) + run.offset;
  }
  if constexpr (Uses::kReadsPacked || Uses::kWritesPacked) directions.data = packed.data();

  if constexpr (Uses::kReadsPacked) packed.load();
  with_weights<kPass, T>(block, arguments, factors.rounding_key, run, [&](auto weight, auto grad) {
    with_momentum<kPass, T>(block, arguments, run, [&](auto momentum) {
      const Arrays<T, decltype(weight), decltype(momentum)> arrays{weight, grad, momentum,
                                                                   second_moment, directions};
      run_arrays<kPass>(arrays, factors, run.count, sum);
    });
  });
  if constexpr (Uses::kWritesPacked) packed.store();
}

template <class T>
void run_pass(Pass pass, const Block& block, const PassArguments& arguments,
              const Factors<T>& factors, Run run, SquareSum<double>& sum) {
  const int64_t length = in_whole_runs(kSlice, pass, arguments);
  with_pass(pass, [&](auto constant) {
    for (int64_t done = 0; done < run.count; done += length) {
      const Run slice{run.offset + done, run.packed_offset + done,
                      smaller(length, run.count - done), run.place_shift};
      run_slice<constant()>(block, arguments, factors, slice, sum);
    }
  });
}

}  // namespace rankone::kernels::cpu::CPU_CAPABILITY
