#include "bindings/potentials.h"

#include <pybind11/stl.h>
#include <rankone/potentials.h>

#include "bindings/settings.h"
#include "linalg/checks.h"
#include "linalg/plain_math.h"

namespace rankone::bindings {
namespace {

using Handle = std::shared_ptr<Potential>;
using Place = std::array<int64_t, 3>;

/// Calls back into Python from a step, which runs without the GIL. An exception raised there
/// unwinds through the engine and is raised again as itself.
class PythonPotential final : public Potential {
 public:
  /// `answer(method, tensor, step, index, block, state)` returns a tensor that it has checked, or
  /// None for a dual norm that is not defined. `shapes(rows, columns)` is absent if it has no
  /// state.
  PythonPotential(std::string name, py::function answer, std::optional<py::function> shapes)
      : name_(std::move(name)), answer_(std::move(answer)), shapes_(std::move(shapes)) {}

  std::string name() const override { return name_; }

  at::Tensor value(const at::Tensor& m, Draw draw) const override { return ask("value", m, draw); }

  at::Tensor subgradient(const at::Tensor& m, Draw draw) const override {
    return ask("subgradient", m, draw);
  }

  at::Tensor dual_norm(const at::Tensor& y, Draw draw) const override {
    const at::Tensor norm = ask("dual_norm", y, draw);
    return norm.defined() ? norm : Potential::dual_norm(y, draw);
  }

  at::Tensor directions(const at::Tensor& batch, const Draws& draws) const override {
    return ask("directions", batch, draws);
  }

  StateShapes state_shapes(int64_t rows, int64_t columns) const override {
    if (!shapes_) return {};
    const py::gil_scoped_acquire acquire;
    return py::cast<StateShapes>((*shapes_)(rows, columns));
  }

  at::Tensor advance(const at::Tensor& batch, const Draws& draws,
                     const PotentialState& state) const override {
    return ask("directions", batch, draws, state);
  }

 private:
  template <class Where>
  at::Tensor ask(const char* method, const at::Tensor& input, const Where& where,
                 const PotentialState& state = {}) const {
    const py::gil_scoped_acquire acquire;
    const py::object result = answer_(method, input, where.step, where.index, where.block, state);
    return result.is_none() ? at::Tensor() : py::cast<at::Tensor>(result);
  }

  std::string name_;
  py::function answer_;  ///< Groups are destroyed with the GIL held, and this goes with them.
  std::optional<py::function> shapes_;
};

Draw draw_at(const Place& place) { return {place[0], place[1], place[2]}; }

template <auto method>
at::Tensor on_matrix(const Potential& potential, const at::Tensor& m, const Place& place) {
  const py::gil_scoped_release release;
  return (potential.*method)(m, draw_at(place));
}

std::array<at::Tensor, 3> decompose(const Potential& potential, const at::Tensor& m,
                                    const Place& place) {
  const py::gil_scoped_release release;
  const Decomposition terms = potential.decompose(m, draw_at(place));
  return {terms.coefficients, terms.left, terms.right};
}

std::vector<at::Tensor> bases_for(const Potential& potential, const at::Tensor& m,
                                  const Place& place) {
  const py::gil_scoped_release release;
  if (const auto* row_norm = dynamic_cast<const potentials::RowNorm*>(&potential)) {
    return {row_norm->draw_basis(m, draw_at(place))};
  }
  const auto [u, v] =
      dynamic_cast<const potentials::RotatedL1&>(potential).draw_basis(m, draw_at(place));
  return {u, v};
}

at::Tensor directions(const Potential& potential, const at::Tensor& batch, const at::Tensor& step,
                      std::vector<int64_t> index, std::vector<int64_t> block) {
  linalg::check_supported(batch, "the input of directions");
  TORCH_CHECK_VALUE(batch.dim() == 3 && batch.numel() > 0 && batch.element_size() >= 4,
                    "directions needs a non-empty float32 or float64 batch of matrices, but got ",
                    batch.scalar_type(), " of shape ", batch.sizes());
  const int64_t count = batch.size(0);
  TORCH_CHECK_VALUE(
      step.numel() == count && std::ssize(index) == count && std::ssize(block) == count,
      "step, index and block need an entry for each of the ", count, " matrices, but have ",
      step.numel(), ", ", index.size(), " and ", block.size());
  potential.check_size(batch.size(1), batch.size(2));
  const py::gil_scoped_release release;
  const linalg::PlainMathGuard guard;
  return potential.directions(batch, {step.to(batch.device(), at::kLong).reshape({count}),
                                      std::move(index), std::move(block)});
}

Handle python_potential(std::string name, py::function answer, std::optional<py::function> shapes) {
  return std::make_shared<PythonPotential>(std::move(name), std::move(answer), std::move(shapes));
}

}  // namespace

void define_potentials(py::module_& module) {
  py::class_<Potential, Handle>(module, "Potential", py::module_local())
      .def(py::init(&read_potential))
      .def("name", &Potential::name)
      .def("value", on_matrix<&Potential::value>)
      .def("subgradient", on_matrix<&Potential::subgradient>)
      .def("direction", on_matrix<&Potential::direction>)
      .def("dual_norm", on_matrix<&Potential::dual_norm>)
      .def("decompose", decompose)
      .def("bases", bases_for)
      .def("directions", directions);
  module.def("python_potential", python_potential);
}

}  // namespace rankone::bindings
