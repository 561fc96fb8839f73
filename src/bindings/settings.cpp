#include "bindings/settings.h"

#include <pybind11/stl.h>
#include <rankone/potentials.h>
#include <torch/csrc/Dtype.h>

namespace rankone::bindings {
namespace {

[[noreturn]] void refuse(const char* key, const char* expected, py::handle value) {
  throw py::type_error(
      c10::str(key, " must be ", expected, ", but got ", std::string(py::repr(value))));
}

/// The value under `key`, or a null handle if it is missing.
py::handle find(const py::dict& settings, const char* key) {
  return PyDict_GetItemString(settings.ptr(), key);
}

/// The same, with None counted as missing.
py::handle find_given(const py::dict& settings, const char* key) {
  const py::handle value = find(settings, key);
  return value && !value.is_none() ? value : py::handle();
}

template <class T>
void convert(py::handle value, const char* key, const char* expected, T& out) {
  if (!value) return;
  try {
    out = py::cast<T>(value);
  } catch (const py::cast_error&) {
    refuse(key, expected, value);
  }
}

template <class T>
void read(const py::dict& settings, const char* key, const char* expected, T& out) {
  convert(find(settings, key), key, expected, out);
}

void read_coefficients(const py::dict& settings, NewtonSchulzCoefficients& out) {
  std::variant<std::string, Quintic, std::vector<Quintic>> given = "jordan";
  read(settings, "ns_coefficients", "a name, a triple or a list of triples", given);
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (std::is_same_v<T, Quintic>) {
          out = std::vector<Quintic>{value};
        } else {
          out = value;
        }
      },
      given);
}

std::optional<at::ScalarType> read_dtype(const py::dict& settings) {
  const py::handle value = find_given(settings, "ns_dtype");
  if (!value) return std::nullopt;
  if (!THPDtype_Check(value.ptr())) refuse("ns_dtype", "a torch.dtype or None", value);
  return py::cast<at::ScalarType>(value);
}

std::shared_ptr<const Potential> potential_in(const py::dict& settings) {
  const py::handle value = find_given(settings, "potential");
  if (!value) return nullptr;
  if (py::isinstance<py::type>(value) || !py::hasattr(value, "_for_engine")) {
    refuse("potential", "an instance of rankone.potentials.Potential", value);
  }
  return py::cast<std::shared_ptr<Potential>>(value.attr("_for_engine")());
}

optim::RuleSettings read_rule(const py::dict& settings) {
  optim::RuleSettings rule;
  read(settings, "rule", "a name", rule.rule);
  read(settings, "lr_ratio", "a number", rule.lr_ratio);
  read(settings, "weight_decay", "a number", rule.weight_decay);
  read(settings, "momentum", "a number", rule.momentum);
  read(settings, "nesterov", "a bool", rule.nesterov);
  read(settings, "betas", "a pair of numbers", rule.betas);
  read(settings, "eps", "a number", rule.eps);
  read(settings, "ns_steps", "an integer", rule.ns_steps);
  read_coefficients(settings, rule.ns_coefficients);
  rule.ns_dtype = read_dtype(settings);
  read(settings, "adjust_lr_fn", "a name or None", rule.adjust_lr_fn);
  read(settings, "blocks", "an integer", rule.blocks);
  read(settings, "basis", "a name", rule.basis);
  read(settings, "attention_momentum", "a number", rule.attention_momentum);
  read(settings, "bias_correction", "a bool", rule.bias_correction);
  if (rule.rule == "lionk") rule.potential = potential_in(settings);
  return rule;
}

}  // namespace

NewtonSchulzOptions read_newton_schulz(const py::dict& settings) {
  NewtonSchulzOptions options;
  read(settings, "ns_steps", "an integer", options.steps);
  read_coefficients(settings, options.coefficients);
  read(settings, "eps", "a number", options.eps);
  options.dtype = read_dtype(settings);
  convert(find_given(settings, "fused"), "fused", "a bool or None", options.fused);
  return options;
}

std::shared_ptr<Potential> read_potential(std::string_view kind, const py::dict& settings) {
  using namespace potentials;
  const optim::RuleSettings given = read_rule(settings);
  if (kind == "Frobenius") return std::make_shared<Frobenius>(given.eps);
  if (kind == "L1") return std::make_shared<L1>();
  if (kind == "Nuclear") return std::make_shared<Nuclear>(read_newton_schulz(settings));
  if (kind == "SplitNuclear") {
    return std::make_shared<SplitNuclear>(given.blocks, read_newton_schulz(settings));
  }
  int64_t seed = 0;
  read(settings, "seed", "a 64-bit integer", seed);
  const Basis basis = basis_from_name(given.basis);
  if (kind == "RowNorm") return std::make_shared<RowNorm>(basis, seed, given.eps);
  TORCH_INTERNAL_ASSERT(kind == "RotatedL1");
  return std::make_shared<RotatedL1>(basis, seed);
}

engine::Group read_group(const py::dict& settings, const py::sequence& rules) {
  optim::GroupSettings group;
  for (const py::handle rule : rules) group.rules.push_back(read_rule(py::cast<py::dict>(rule)));

  at::Tensor device_lr;
  const py::handle lr = find(settings, "lr");
  if (py::detail::make_caster<at::Tensor> tensor; lr && tensor.load(lr, false)) device_lr = tensor;
  if (device_lr.defined() && device_lr.numel() != 1) refuse("lr", "a single number", lr);
  // Reading an accelerator's tensor here would wait for the accelerator.
  if (!device_lr.defined() || device_lr.is_cpu()) {
    device_lr.reset();
    convert(lr, "lr", "a number", group.lr);
  }

  convert(find_given(settings, "split"), "split", "a sequence of integers", group.split);
  read(settings, "layout", "a name or None", group.layout);
  read(settings, "transposed", "a bool", group.transposed);
  read(settings, "maximize", "a bool", group.maximize);
  read(settings, "fused", "a bool or None", group.fused);
  convert(find_given(settings, "stochastic_rounding"), "stochastic_rounding", "a bool",
          group.stochastic_rounding);
  read(settings, "seed", "a 64-bit integer", group.seed);
  read(settings, "warmup_steps", "an integer", group.warmup_steps);
  read(settings, "max_grad_norm", "a number or None", group.max_grad_norm);

  engine::Group result = optim::make_group(group);
  result.device_lr = std::move(device_lr);
  return result;
}

}  // namespace rankone::bindings
