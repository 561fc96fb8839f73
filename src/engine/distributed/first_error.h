#pragma once

#include <exception>

namespace rankone::engine::distributed {

/// A rank that threw at once would leave the others waiting. It keeps its error here, goes on with
/// the collectives, and tells them at the next check.
class FirstError {
 public:
  explicit FirstError(bool is_kept) : is_kept_(is_kept) {}

  template <class Function>
  void attempt(const Function& function) {
    try {
      function();
    } catch (const std::exception&) {
      if (!is_kept_) throw;
      if (!error) error = std::current_exception();
    }
  }

  bool is_kept() const { return is_kept_; }

  std::exception_ptr error;

 private:
  bool is_kept_;
};

}  // namespace rankone::engine::distributed
