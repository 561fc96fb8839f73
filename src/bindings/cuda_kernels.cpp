// The extension holds no CUDA code. It gets the kernels from rankone._builder.cuda_kernels, which
// compiles and loads them as a library of their own.

#include <pybind11/stl.h>

#include <atomic>

#include "kernels/backend.h"
#include "kernels/cuda_build.h"

namespace rankone::kernels {
namespace {

pybind11::object ask_builder(const char* question) {
  return pybind11::module_::import("rankone._builder.cuda_kernels").attr(question)();
}

}  // namespace

CudaBuild cuda_build() {
  const pybind11::gil_scoped_acquire acquire;
  auto [toolkit, why_absent] = ask_builder("describe").cast<std::pair<std::string, std::string>>();
  return {.toolkit = std::move(toolkit), .why_absent = std::move(why_absent)};
}

const Backend* cuda_backend() {
  using EntryPoint = const Backend* (*)();
  static std::atomic<EntryPoint> entry_point;
  if (entry_point == nullptr) {
    const pybind11::gil_scoped_acquire acquire;
    const pybind11::object address = ask_builder("entry_point");
    if (address.is_none()) return nullptr;
    entry_point = reinterpret_cast<EntryPoint>(PyLong_AsVoidPtr(address.ptr()));
  }
  return entry_point.load()();
}

}  // namespace rankone::kernels
