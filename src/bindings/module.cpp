#include <pybind11/stl.h>
#include <rankone/basis.h>
#include <rankone/build_info.h>
#include <torch/csrc/Exceptions.h>

#include "bases/bases.h"
#include "bindings/distributed.h"
#include "bindings/groups.h"
#include "bindings/potentials.h"
#include "bindings/routing.h"
#include "bindings/settings.h"
#include "linalg/backend.h"
#include "potentials/matrix.h"

namespace rankone::bindings {
namespace {

at::Tensor hadamard(const at::Tensor& x, int64_t seed, int64_t step, int64_t index, int64_t block,
                    bool inverse) {
  potentials::check_matrix(x, "hadamard");
  const at::Tensor keys = bases::keys(seed, Draws::single({step, index, block}, x.device()));
  const at::Tensor batch = x.detach().clone(at::MemoryFormat::Contiguous).unsqueeze(0);
  (inverse ? bases::hadamard_back_ : bases::hadamard_forward_)(batch, keys);
  return batch.squeeze(0);
}

void register_backend(at::Device device, const py::capsule& backend) {
  const void* pointer = PyCapsule_GetPointer(backend.ptr(), "rankone::kernels::Backend");
  if (pointer == nullptr) throw py::error_already_set();
  linalg::register_backend(device.type(), *static_cast<const kernels::Backend*>(pointer));
}

py::dict build_info_dict() {
  using namespace py::literals;
  const BuildInfo info = build_info();
  return py::dict(
      "version"_a = info.version, "torch"_a = info.torch_version, "isa"_a = info.isa,
      "threads"_a = info.threads,
      "cuda"_a = info.cuda.empty() ? std::nullopt : std::optional(info.cuda),
      "why_no_cuda"_a = info.cuda.empty() ? std::optional(info.why_no_cuda) : std::nullopt);
}

void define(py::module_& module) {
  using namespace py::literals;
  // Gives c10's errors their Python types, whichever pybind11 torch itself was built with.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });

  define_presets(module);
  define_groups(module);
  define_potentials(module);
  define_routing(module);
  module.def(
      "orthogonalize",
      [](const at::Tensor& m, const py::dict& settings) {
        const NewtonSchulzOptions options = read_newton_schulz(settings);
        const py::gil_scoped_release release;
        return orthogonalize(m, options);
      },
      "m"_a, "settings"_a);
  module.def(
      "draw_basis",
      [](std::string_view basis, int64_t size, int64_t seed, int64_t step, int64_t index,
         int64_t block, at::ScalarType dtype, at::Device device) {
        return draw_basis(basis_from_name(basis), size, seed, {step, index, block},
                          at::TensorOptions(dtype).device(device));
      },
      "basis"_a, "size"_a, "seed"_a, "step"_a, "index"_a, "block"_a, "dtype"_a, "device"_a);
  module.def("hadamard", hadamard, "x"_a, "seed"_a, "step"_a, "index"_a, "block"_a, "inverse"_a);
  module.def("register_backend", register_backend, "device"_a, "backend"_a);
  module.def(
      "has_kernels", [](at::Device device) { return linalg::backend_for(device) != nullptr; },
      "device"_a);
  module.def("build_info", build_info_dict);
  define_distributed(module);
}

}  // namespace
}  // namespace rankone::bindings

PYBIND11_MODULE(_C, module) { rankone::bindings::define(module); }
