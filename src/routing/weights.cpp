// Works out what each parameter is. Libraries are recognized by attributes and class names.

#include "routing/weights.h"

#include <unordered_map>
#include <utility>

namespace rankone::routing {
namespace {

Weight as(Weight weight, Role role, std::string reason, std::optional<std::string> layout = {}) {
  weight.role = role;
  weight.reason = std::move(reason);
  weight.layout = std::move(layout);
  return weight;
}

Weight from_name_and_shape(const Weight& weight) {
  const size_t dimensions = weight.shape.size();
  const Role table = dimensions < 2 ? Role::Vector : Role::Embedding;
  const Role head = dimensions < 2 ? Role::Vector : Role::Head;
  if (weight.named == NameRole::Embedding) return as(weight, table, "embedding, by its name");
  if (weight.named == NameRole::Head) return as(weight, head, "output head, by its name");
  if (weight.named == NameRole::NormOrBias) {
    return as(weight, Role::Vector, "norm or bias, by its name");
  }
  if (dimensions < 2) return as(weight, Role::Vector, "fewer than two dimensions");
  if (dimensions == 2) return as(weight, Role::Matrix, "matrix");
  if (weight.named == NameRole::Experts) {
    return as(weight, Role::Matrix, "stacked experts, by its name", "stack");
  }
  if (dimensions == 3 && names_a_convolution(weight.name)) {
    return as(weight, Role::Matrix, "convolution, by its name", "flatten");
  }
  return as(weight, Role::Matrix, std::to_string(dimensions) + " dimensions");
}

bool experts_are_transposed(const Module& owner) {
  if (const auto declared = owner.integer({"is_transposed"})) return *declared != 0;
  // The fused gate and up projection has twice as many outputs as `down_proj` has inputs.
  const Shape* up = owner.parameter({"gate_up_proj"});
  const Shape* down = owner.parameter({"down_proj"});
  return up && down && up->size() == 3 && down->size() == 3 && (*up)[1] == (*down)[2] &&
         (*up)[2] == 2 * (*down)[1];
}

Weight from_custom_owner(const Weight& weight, const Module& owner, bool has_layout) {
  const Shape& shape = weight.shape;
  Weight named = from_name_and_shape(weight);
  if (named.role != Role::Matrix) return named;
  if (std::ranges::count_if(shape, [](int64_t size) { return size > 1; }) < 2) {
    return as(weight, Role::Vector, "a vector with unit dimensions");
  }
  if (shape.size() == 3 &&
      (named.layout == "stack" || owner.integer({"num_experts"}) == shape[0])) {
    named.transposed = experts_are_transposed(owner);
    return as(named, Role::Matrix, "stacked experts", "stack");
  }
  const bool is_kernel = shape.size() > 3 && weight.name.ends_with("weight");
  if (shape.size() == 2 || is_kernel || has_layout) return named;
  return as(weight, Role::Vector, std::to_string(shape.size()) + " dimensions, in no known layer");
}

Weight from_owner(Weight weight, const Module& owner, bool has_layout) {
  if (weight.shape.size() < 2) return as(weight, Role::Vector, "fewer than two dimensions");
  if (owner.is({"nn.Embedding", "nn.EmbeddingBag"}) || owner.class_ends_with({"Embedding"})) {
    return as(weight, Role::Embedding, "embedding");
  }
  if (owner.class_ends_with({"Norm", "Norm1d", "Norm2d", "Norm3d"}) ||
      role_of_name(weight.name.substr(weight.name.rfind('.') + 1)) == NameRole::NormOrBias) {
    return as(weight, Role::Vector, "norm or bias");
  }
  if (weight.named == NameRole::Head) return as(weight, Role::Head, "output head");
  if (owner.is({"nn.Linear"})) return as(weight, Role::Matrix, "linear");
  weight.transposed = owner.is({"Conv1D", "nn._ConvTransposeNd"});  // Hugging Face's, torch's
  if (owner.is({"Conv1D"})) return as(weight, Role::Matrix, "linear, stored as (in, out)");
  if (!owner.is({"nn._ConvNd"})) return from_custom_owner(weight, owner, has_layout);
  if (const auto groups = owner.integer({"groups"});
      groups > 1 && groups == owner.integer({"in_channels"})) {
    return as(weight, Role::Vector, "depthwise convolution, which mixes no channels");
  }
  if (weight.shape.size() == 3) return as(weight, Role::Matrix, "convolution", "flatten");
  return as(weight, Role::Matrix, "convolution");
}

/// The module or its nearest ancestor that passes the test.
const Module* enclosing(const Module* module, const auto& test) {
  while (module && !test(*module)) module = module->parent;
  return module;
}

/// A plain network that names no head ends in one, unless it ends in a block of layers.
const Module* last_linear(const std::vector<Weight>& weights) {
  const Weight* last = nullptr;
  bool is_alone = true;
  for (const Weight& weight : weights) {
    if (weight.named == NameRole::Head) return nullptr;
    if (weight.role != Role::Matrix) continue;
    is_alone = is_alone && (!last || last->layer == weight.layer);
    last = &weight;
  }
  if (is_alone || last->named != NameRole::Other) return nullptr;
  const Module& layer = *last->layer;
  Words path = split_lowercase(layer.path);
  std::erase_if(path, [](const std::string& component) { return component.starts_with("_"); });
  const bool is_in_block =
      is_inside_numbered_block(path) ||
      (layer.parent && layer.parent->is({"nn.MultiheadAttention", "nn.TransformerEncoderLayer",
                                         "nn.TransformerDecoderLayer"})) ||
      enclosing(&layer, [](const Module& outer) { return outer.integer({"names_heads"}); });
  return base_layer(layer).is({"nn.Linear"}) && !is_in_block ? &layer : nullptr;
}

using WeightsByName = std::unordered_map<std::string, Weight>;

WeightsByName read_model(const Model& model, bool has_layout) {
  std::vector<Weight> weights;
  for (const Module& holder : model.modules()) {
    const bool is_parametrized = holder.parent && holder.parent->name() == "parametrizations";
    const Module& owner = is_parametrized ? *holder.parent->parent : holder;
    // PEFT puts a layer and its adapters inside a wrapper that stands where the layer stood.
    const Module* wrapper =
        enclosing(owner.parent, [](const Module& outer) { return outer.child({"base_layer"}); });
    for (const auto& [own_name, shape, trainable, is_marked] : holder.parameters) {
      const std::string name = holder.path_of(own_name);
      weights.push_back(from_owner({name, shape, role_of_name(name), wrapper ? wrapper : &owner},
                                   owner, has_layout));
    }
  }
  const Module* last = last_linear(weights);
  const auto is_head = [&](const Module& module) {
    return &module == last || module.integer({"is_named_head"});
  };
  WeightsByName by_name;
  for (const Weight& weight : weights) {
    const bool ends =
        weight.role == Role::Matrix && enclosing(&model.owner_of(weight.name), is_head);
    by_name[weight.name] = ends ? as(weight, Role::Head, "output head") : weight;
  }
  return by_name;
}

}  // namespace

const Module& base_layer(const Module& layer) {
  const Module* inner = layer.child({"base_layer"});
  return inner ? *inner : layer;
}

std::vector<Weight> read_weights(std::span<const Facts> facts, bool has_layout) {
  std::unordered_map<const Model*, WeightsByName> models;
  std::vector<Weight> weights;
  weights.reserve(facts.size());
  for (const Facts& known : facts) {
    const Model* model = known.model.get();
    if (model && !models.contains(model)) models[model] = read_model(*model, has_layout);
    const auto under = [&](const std::string& name) {
      return model ? models[model].at(name)
                   : from_name_and_shape({name, known.shape, role_of_name(name)});
    };
    Weight& weight = weights.emplace_back(under(known.name));
    for (const std::string& name : known.other_names) {
      const Weight tied = under(name);
      if (weight.role == Role::Matrix && tied.role != Role::Matrix) {
        weight = as(weight, tied.role, "tied to " + name + " (" + tied.reason + ")");
      }
    }
  }
  return weights;
}

}  // namespace rankone::routing
