#pragma once

#include <algorithm>

#include "kernels/backend.h"

namespace rankone::kernels {

/// The iteration, over any kind of products. A segment of several steps is the Gram form: it
/// works on the small squares alone and touches Y once, at its end. Rounding gives R slightly
/// negative eigenvalues that each step multiplies by about a^2, so segments are short.
template <class Products>
void run_steps(Products& products, const Iteration& iteration, bool gram_form) {
  const auto list = iteration.coefficients;
  auto r = products.new_square();
  auto z = products.new_square();
  auto q = gram_form ? products.new_square() : decltype(r){};
  auto spare = gram_form ? products.new_square() : decltype(r){};

  for (int64_t begin = 0; begin < iteration.steps;) {
    const int64_t longest = begin == 0 ? 2 : 3;
    const int64_t end = std::min(iteration.steps, begin + (gram_form ? longest : 1));
    products.gram(r);
    for (int64_t step = begin; step < end; ++step) {
      const auto [a, b, c] = list[std::min<size_t>(step, list.size() - 1)];
      // Z is kept without its aI, which each product adds before it rounds.
      products.symmetric(z, r, r, c, r, b);
      if (end - begin == 1) {
        products.multiply(z, a);
        break;
      }
      if (step + 1 < end) {
        products.symmetric(spare, r, z, 1, r, a);
        products.symmetric(r, z, spare, 1, spare, a);
      }
      if (step == begin) {
        products.shifted(q, z, a);
      } else {
        products.symmetric(spare, q, z, 1, q, a);
        std::swap(q, spare);
      }
      if (step + 1 == end) products.multiply(q, 0);
    }
    begin = end;
  }
}

}  // namespace rankone::kernels
