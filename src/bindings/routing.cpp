#include "bindings/routing.h"

#include <pybind11/stl.h>

#include <array>

#include "routing/names.h"

namespace rankone::bindings {

namespace py = pybind11;
using routing::Facts;
using routing::Model;
using routing::Module;

void define_routing(py::module_& module) {
  using Parameters = std::vector<std::tuple<std::string, routing::Shape, bool>>;
  using Description =
      std::tuple<std::string, routing::Words, decltype(Module::integers), Parameters>;
  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      .def(py::init([](std::vector<Description> descriptions) {
        std::vector<Module> modules;
        modules.reserve(descriptions.size());
        for (auto& [path, classes, integers, parameters] : descriptions) {
          modules.push_back({std::move(path), std::move(classes), std::move(integers)});
          for (const auto& [name, shape, trainable] : parameters) {
            modules.back().parameters.push_back({name, shape, trainable});
          }
        }
        return std::make_shared<Model>(std::move(modules));
      }));
  py::class_<Facts>(module, "Facts")
      .def(py::init([](const std::vector<std::string>& names, routing::Shape shape, bool trainable,
                       std::shared_ptr<Model> model, bool is_marked_undecayed) {
             return Facts{names.at(0),      std::move(shape),
                          trainable,        {names.begin() + 1, names.end()},
                          std::move(model), is_marked_undecayed};
           }),
           py::arg("names"), py::arg("shape"), py::arg("trainable"), py::arg("model"),
           py::arg("is_marked_undecayed") = false)
      .def_readonly("name", &Facts::name);
  module.def("role_of_name", [](std::string_view name) {
    constexpr std::array kNames{"other", "embedding",       "head",   "norm_or_bias", "query",
                                "key",   "query_key_value", "experts"};
    return kNames.at(static_cast<size_t>(routing::role_of_name(name)));
  });
}

}  // namespace rankone::bindings
