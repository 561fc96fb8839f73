#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "routing/words.h"

// What a front end sees of a model, written down without drawing any conclusion.
namespace rankone::routing {

using Shape = std::vector<int64_t>;

/// What a weight is for. A head that is tied to an embedding is an embedding.
enum class Role : uint8_t { Matrix, Embedding, Head, Vector };

struct Parameter {
  std::string name;
  Shape shape;
  bool trainable = true;
};

struct Module {
  std::string path;                  ///< Dotted, and empty for the root.
  std::vector<std::string> classes;  ///< Its own, then its bases. Torch's begin with "nn.".
  /// Its integer and boolean attributes, and its configuration's as "config.*". "names_heads" marks
  /// a model with a method that returns its head, and "is_named_head" what that returned.
  std::map<std::string, int64_t, std::less<>> integers;
  std::vector<Parameter> parameters;  ///< Its own, without its children's.
  const Module* parent = nullptr;     ///< Model sets these two.
  std::vector<const Module*> children;

  std::string_view name() const;
  std::string path_of(const std::string& member) const;
  bool is(Vocabulary any_class) const;
  bool class_ends_with(Vocabulary ends) const;
  /// Each of these gives the first that exists.
  std::optional<int64_t> integer(Vocabulary names) const;
  const Module* child(Vocabulary names) const;
  const Shape* parameter(Vocabulary names) const;
};

class Model {
 public:
  /// Parents come before their children, in the order of registration.
  explicit Model(std::vector<Module> modules);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const std::vector<Module>& modules() const { return modules_; }
  /// The module that holds the parameter or module of this dotted name.
  const Module& owner_of(std::string_view name) const;

 private:
  std::vector<Module> modules_;
  std::map<std::string_view, Module*> by_path_;
};

struct Facts {
  std::string name;  ///< Empty for a bare tensor.
  Shape shape;
  bool trainable = true;
  std::vector<std::string> other_names;  ///< Of a tied weight.
  std::shared_ptr<const Model> model;    ///< Where the weight came from a module.
  bool is_marked_undecayed = false;      ///< It has the attribute `_no_weight_decay`.
};

}  // namespace rankone::routing
