// Finds the layers that end a model. The order of registration stands in for the order of use, so a
// layer is hidden if a later one takes as many inputs as it has outputs.

#include <set>
#include <unordered_map>

#include "routing/known.h"
#include "routing/weights.h"

namespace rankone::routing {
namespace {

/// A layer's matrix, with those of its adapters.
struct Layer {
  std::vector<Weight*> weights;
  int64_t inputs;
  int64_t outputs;
  bool feeds_a_layer = false;  ///< Or a norm.
  bool may_be_joined = false;  ///< A later layer takes a width that joining or flattening makes.
  bool makes_latents = false;
  bool is_fed = false;
  bool starts_a_network = false;  ///< It takes what the first layer takes, and is not that one.

  const Weight& weight() const { return *weights.front(); }
  const Module& module() const { return *weight().layer; }
  bool is_in_attention() const { return weight().projection.is_in_attention; }
  bool is_convolution() const { return weight().shape.size() > 2 && weight().layout != "stack"; }
};

bool is_norm(const Weight& weight) {
  const auto is_vector = [](const Parameter& own) { return own.shape.size() == 1; };
  return weight.own_name == "weight" && std::ranges::all_of(weight.owner->parameters, is_vector) &&
         weight.shape.size() == 1;
}

bool is_conditioning(const Weight& weight) {
  return std::ranges::any_of(weight.path, [](const std::string& component) {
    return any_means(words_of(component), Meaning::Conditioning);
  });
}

/// An encoder's last convolution may make a mean and a variance for each of the decoder's inputs.
bool makes_latents(const Layer& layer, const Layer& next) {
  const Words &from = layer.weight().path, &to = next.weight().path;
  const auto [own, other] = std::ranges::mismatch(from, to);
  return own != from.end() && other != to.end() && *own == "encoder" && layer.is_convolution() &&
         next.is_convolution() && next.inputs <= layer.outputs && layer.outputs <= 2 * next.inputs;
}

std::vector<Layer> layers_of(const std::vector<Weight*>& weights) {
  std::vector<Layer> layers;
  std::unordered_map<int64_t, size_t> taken_after;  // a width, and how many layers came before
  for (Weight* weight : weights) {
    if (is_norm(*weight)) taken_after[weight->shape[0]] = layers.size();
    if (weight->role != Role::Matrix) continue;
    // Nothing ends in a side branch, wherever it was registered.
    if (is_conditioning(*weight)) {
      taken_after[weight->inputs()] = layers.size();
      continue;
    }
    const bool is_kernel = weight->own_name == "weight" && weight->layout != "stack";
    const int64_t outputs = is_kernel && weight->transposed ? weight->shape[1] : weight->outputs();
    if (weight->layer != weight->owner && !layers.empty() &&
        layers.back().weight().path == weight->path) {
      layers.back().weights.push_back(weight);
      layers.back().outputs = outputs;
      continue;
    }
    taken_after[weight->inputs()] = layers.size();
    layers.push_back({{weight}, weight->inputs(), outputs});
  }
  std::set<int64_t> made;
  std::set<int64_t> taken;
  for (size_t i = 0; i < layers.size(); ++i) {
    Layer& layer = layers[i];
    layer.feeds_a_layer = taken_after[layer.outputs] > i;
    layer.makes_latents = i + 1 < layers.size() && makes_latents(layer, layers[i + 1]);
    layer.feeds_a_layer |= layer.makes_latents;
    layer.is_fed = made.contains(layer.inputs);
    if (taken.insert(layer.inputs).second && !layer.is_fed) {
      for (size_t j = 0; j < i; ++j) layers[j].may_be_joined |= layers[j].outputs < layer.inputs;
    }
    if (i > 0 && layers[i - 1].is_convolution() && !layer.is_convolution()) {
      layers[i - 1].may_be_joined |=
          layer.inputs % std::max<int64_t>(1, layers[i - 1].outputs) == 0;
    }
    // Two towers end, and this layer takes their outputs side by side.
    for (size_t j = 0; j + 1 < i && !layers[i - 1].feeds_a_layer; ++j) {
      if (layers[j].feeds_a_layer || layers[j].outputs + layers[i - 1].outputs != layer.inputs)
        continue;
      layers[j].may_be_joined = layers[i - 1].may_be_joined = true;
    }
    layer.starts_a_network = i > 0 && layer.inputs == layers.front().inputs;
    made.insert(layer.outputs);
  }
  return layers;
}

bool is_inside(const Module& module, const Module* outer) {
  return enclosing(&module, [&](const Module& each) { return &each == outer; }) != nullptr;
}

/// Whether the layer is one of a stack of blocks, or has a place in attention or a router.
bool is_in_block(const Layer& layer, const Words& path) {
  const Module* parent = layer.module().parent;
  const auto is_numbered = [](const std::string& outer) {  // "denseblock4"
    const std::string word = words_of(outer).back();
    return !outer.ends_with(word) && (word.ends_with("block") || word.ends_with("stage"));
  };
  return is_inside_numbered_block(path) || has_word(path, {"router", "gate"}) ||
         (!path.empty() && std::any_of(path.begin(), path.end() - 1, is_numbered)) ||
         (parent && parent->is({"nn.MultiheadAttention", "nn.TransformerEncoderLayer",
                                "nn.TransformerDecoderLayer"}));
}

bool is_recurrent(const Weight& weight) {
  return weight.own_name.starts_with("weight_ih") || weight.own_name.starts_with("weight_hh");
}

bool has_norm_beside(const Layer& layer) {
  return std::ranges::any_of(layer.module().parent->children, [&](const Module* sibling) {
    const Shape* gain = sibling->parameter({"weight"});
    return gain && *gain == Shape{layer.outputs};
  });
}

/// Whether a square layer's outputs can go to one that was registered before it in the same head.
bool precedes_a_neighbour(std::span<const Layer> layers, size_t position) {
  const Layer& layer = layers[position];
  if (position == 0 || layer.inputs != layer.outputs ||
      !means(layer.module().parent->name(), Meaning::HeadsLayers)) {
    return false;
  }
  const Layer& before = layers[position - 1];
  return before.module().parent == layer.module().parent->parent && before.inputs == layer.outputs;
}

/// Whether a later layer takes this one's outputs from outside the networks that follow, whose
/// layers take the model's inputs or one another's outputs.
bool is_taken_past_other_networks(std::span<const Layer> layers, size_t position) {
  const Layer& layer = layers[position];
  for (size_t i = position + 1; i < layers.size(); ++i) {
    const Layer& later = layers[i];
    if (later.inputs != layer.outputs || later.starts_a_network) continue;
    if (layers[i - 1].outputs != later.inputs || is_inside(layer.module(), later.module().parent)) {
      return true;
    }
  }
  return false;
}

bool is_named_head(std::span<const Layer> layers, size_t position) {
  const Layer& layer = layers[position];
  const Layer* next = position + 1 < layers.size() ? &layers[position + 1] : nullptr;
  const Weight& weight = layer.weight();
  const Module* declared =
      enclosing(weight.owner, [](const Module& outer) { return outer.integer({"is_named_head"}); });
  if (declared && (!layer.feeds_a_layer || !next || !is_inside(next->module(), declared)))
    return true;
  const Words& path = weight.path;
  if (path.empty() || layer.is_in_attention()) return false;
  const std::string& own = path.back();
  if (means(own, Meaning::HeadAnywhere)) return !has_word(path, {"router", "gate"});

  const auto head = std::ranges::find_if(path, names_outputs);
  if (head == path.end() && weight.named != NameRole::Head) return false;
  if (is_in_block(layer, {path.begin(), head == path.end() ? head : head + 1})) return false;
  const Module* parent = layer.module().parent;
  const bool is_last = !next || !is_inside(next->module(), parent);
  if (means(own, Meaning::HeadTransform) && has_norm_beside(layer)) return false;
  if (precedes_a_neighbour(layers, position) || is_recurrent(weight)) return false;
  if (next && !weight.own_name.starts_with("weight") && !names_outputs(own)) return false;
  if (is_last && next && parent->name() == "classifier" && next->inputs != layer.outputs)
    return true;
  if (!layer.feeds_a_layer) {
    const bool head_goes_on =
        !is_last ||
        (next && head != path.end() && std::ranges::mismatch(path, next->weight().path).in1 > head);
    const bool is_joined_next = head_goes_on && !next->is_fed && next->inputs > layer.outputs;
    return names_outputs(own) || !layer.may_be_joined ||
           !(layer.is_convolution() || is_joined_next);
  }
  // An actor may have as many outputs as the critic after it has inputs.
  if (is_last && next && next->starts_a_network && layer.is_fed && !layer.is_convolution() &&
      has_word(path, {"actor", "critic", "policy"}) &&
      !is_taken_past_other_networks(layers, position)) {
    return true;
  }
  // What follows a square layer may take its outputs, or be a second head on its inputs.
  return layer.inputs == layer.outputs && weight.named == NameRole::Head && names_outputs(own) &&
         !has_word({own}, {"pre", "conv"});
}

/// An image's few channels end a model, or one part of it, even if another part takes them.
bool makes_an_image(const Layer& layer, const Layer* next) {
  const Words& path = layer.weight().path;
  if (layer.makes_latents) return false;
  const bool ends_a_part =
      !next || (path.size() > 1 && !next->weight().path.empty() &&
                next->weight().path.front() != path.front() && !is_inside_numbered_block(path));
  return ends_a_part && layer.is_convolution() && layer.is_fed && layer.outputs <= 4 &&
         layer.inputs >= 4 * layer.outputs && !has_word(path, {"se", "attn", "attention", "gate"});
}

/// Whether no later layer can take the layer's outputs.
bool is_loose_end(std::span<const Layer> layers, size_t position) {
  const Layer& layer = layers[position];
  const Weight& weight = layer.weight();
  if (layer.feeds_a_layer || layer.may_be_joined || weight.own_name != "weight" ||
      layer.is_in_attention() || is_in_block(layer, weight.path)) {
    return false;
  }
  // A gate may be registered after the layer that takes its product with its twin.
  const auto is_hidden_twin = [&](const Layer& earlier) {
    return earlier.module().parent == layer.module().parent && earlier.feeds_a_layer &&
           earlier.weight().shape == weight.shape && layer.outputs > layer.inputs;
  };
  if (std::ranges::any_of(layers.first(position), is_hidden_twin)) return false;
  // A later layer of the same module that returns to this one's inputs closes a residual branch.
  for (const Layer& later : layers.subspan(position + 1)) {
    if (!is_inside(later.module(), layer.module().parent) || later.starts_a_network) break;
    if (later.outputs == layer.inputs) return false;
  }
  return true;
}

/// Whether nothing but the model's caller can take the layer's outputs.
bool leads_nowhere(std::span<const Layer> layers, size_t position) {
  if (!is_loose_end(layers, position)) return false;
  const Layer &layer = layers[position], &before = layers[position - 1];
  const bool is_last = position + 1 == layers.size();
  if (layer.outputs < layer.inputs) return layer.is_fed || (is_last && layer.is_convolution());
  if (is_last && layer.is_convolution() && layer.is_fed) return layer.weight().shape.back() == 1;
  const Module* parent = layer.module().parent;
  return (is_last || !is_inside(layers[position + 1].module(), parent)) &&
         before.outputs == layer.inputs && before.module().parent == parent &&
         layer.weight().is_typed() && !layer.is_convolution();
}

/// Heads that share a trunk stand side by side.
bool stands_beside_a_head(std::span<const Layer> layers, size_t position) {
  const Layer &layer = layers[position], &next = layers[position + 1];
  return next.weight().role == Role::Head && next.inputs == layer.inputs &&
         next.module().parent == layer.module().parent && is_loose_end(layers, position);
}

/// A plain network that names no head ends in one, unless it ends in a block of layers.
bool ends_plain_network(const Layer& last) {
  const Weight& weight = last.weight();
  return weight.owner->is({"nn.Linear"}) && weight.named == NameRole::Other &&
         weight.projection.holds.size() < 2 && !is_in_block(last, weight.path);
}

/// A library's model that could name its head and does not is a backbone.
bool is_in_backbone(const Weight& weight) {
  const auto names_heads = [](const Module& outer) { return outer.integer({"names_heads"}); };
  return enclosing(weight.owner, names_heads) != nullptr;
}

/// A stack of blocks may end the model itself, as a graph network's does, if its last block narrows
/// to a width that no earlier layer has. This gives that block's layers, or none.
std::span<const Layer> narrowing_last_block(std::span<const Layer> layers) {
  if (layers.empty() || is_in_backbone(layers.back().weight())) return {};
  const Words& path = layers.back().weight().path;
  const auto index = std::ranges::find_if(path, is_index);
  if (!is_inside_numbered_block(path) || *index == "0") return {};
  size_t first = layers.size() - 1;
  while (first > 0 && std::ranges::mismatch(path, layers[first - 1].weight().path).in1 > index) {
    --first;
  }
  const int64_t width = layers.back().outputs;
  const auto has_width = [&](const Layer& layer) {
    return layer.inputs == width || layer.outputs == width;
  };
  const bool narrows = first > 0 && width < layers[first].inputs &&
                       std::ranges::none_of(layers.first(first), has_width);
  return layers.subspan(narrows ? first : layers.size());
}

bool ends_its_block(const Layer& layer, const Layer& last) {
  const Weight& weight = layer.weight();
  return layer.outputs == last.outputs && !layer.feeds_a_layer && !layer.is_in_attention() &&
         weight.own_name == "weight" && !has_word(weight.path, {"router", "gate"});
}

void mark_heads_among(const std::vector<Weight*>& weights) {
  const std::vector<Layer> layers = layers_of(weights);
  const auto mark = [](const Layer& layer, const char* reason, bool is_in_doubt = false) {
    for (Weight* weight : layer.weights) {
      weight->role = Role::Head;
      weight->reason = reason;
      weight->is_in_doubt = is_in_doubt;
    }
  };
  const auto after = [&](size_t i) { return i + 1 < layers.size() ? &layers[i + 1] : nullptr; };
  bool names_a_head = false;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!is_named_head(layers, i)) continue;
    mark(layers[i], layers[i].weight().is_typed() ? "output head" : "output head, by its name");
    names_a_head = true;
  }
  // Named matrices with no vector among them are probably a selection, and may end anywhere.
  const bool has_vector = std::ranges::any_of(weights, [](auto* w) { return w->shape.size() < 2; });
  for (size_t i = 1; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    const Weight& weight = layer.weight();
    if (weight.role == Role::Head || !(weight.is_typed() || has_vector)) continue;
    const auto goes_on = [](const Module& outer) { return outer.integer({"is_earlier_stage"}); };
    if (enclosing(weight.owner, goes_on) != nullptr) continue;
    const bool is_backbone = is_in_backbone(weight);
    if (!after(i) && !names_a_head && !is_backbone && ends_plain_network(layer)) {
      mark(layer, "output head");
    } else if ((names_a_head || is_backbone) &&
               has_word(weight.path,
                        {"mlp", "ffn", "experts", "mixer", "projector", "adapter", "merger"})) {
      continue;  // These join a model's parts, which may be registered in any order.
    } else if (makes_an_image(layer, after(i)) || leads_nowhere(layers, i)) {
      mark(layer, "output head, since no later layer takes its outputs", !weight.is_typed());
    }
  }
  for (const Layer& layer : narrowing_last_block(layers)) {
    if (names_a_head || !has_vector || !ends_its_block(layer, layers.back())) continue;
    mark(layer, "output head, since no later layer takes its outputs", !layer.weight().is_typed());
  }
  for (size_t i = layers.size(); i-- > 1;) {
    const Layer& layer = layers[i - 1];
    if (layer.weight().role == Role::Head || !stands_beside_a_head(layers, i - 1)) continue;
    mark(layer, "output head, since it stands beside one", !layer.weight().is_typed());
  }
}

/// The sibling that a module is named as a copy of, as `q_net_target` is of `q_net`.
const Module* named_original(const Module& module) {
  Words words = split_lowercase(module.name(), '_');
  const auto is_affix = [](const std::string& word) { return means(word, Meaning::CopyAffix); };
  if (!module.parent || std::erase_if(words, is_affix) == 0) return nullptr;
  for (const Module* sibling : module.parent->children) {
    if (split_lowercase(sibling->name(), '_') == words) return sibling;
  }
  return nullptr;
}

/// The modules that follow a trained twin, as a teacher, a moving average or a target network does.
std::set<const Module*> copies_in(const Model& model) {
  struct Contents {
    size_t hash = 0;
    int64_t matrices = 0;
    bool is_trained = false;
  };
  std::unordered_map<const Module*, Contents> contents;
  std::set<size_t> trained;
  for (auto module = model.modules().rbegin(); module != model.modules().rend(); ++module) {
    Contents& own = contents[&*module];
    for (const Parameter& parameter : module->parameters) {
      for (const int64_t size : parameter.shape) own.hash = own.hash * 1000003 + size;
      own.matrices += parameter.shape.size() > 1;
      own.is_trained |= parameter.trainable;
    }
    if (own.is_trained) trained.insert(own.hash);
    if (own.hash == 0) continue;
    Contents& outer = contents[module->parent];
    outer.hash = outer.hash * 1000003 + (own.hash ^ std::hash<std::string_view>()(module->name()));
    outer.matrices += own.matrices;
    outer.is_trained |= own.is_trained;
  }
  std::set<const Module*> copies;
  for (const Module& module : model.modules()) {
    const auto& [hash, matrices, is_trained] = contents[&module];
    if (matrices < 2 || std::ranges::any_of(split_lowercase(module.path), is_index)) continue;
    const Module* original = named_original(module);
    const bool is_copy =
        is_trained ? original && contents[original].hash == hash : trained.contains(hash);
    if (is_copy &&
        !enclosing(&module, [&](const Module& outer) { return copies.contains(&outer); })) {
      copies.insert(&module);
    }
  }
  return copies;
}

}  // namespace

void mark_heads(std::vector<Weight>& weights) {
  if (weights.empty()) return;
  const auto copies = copies_in(*weights.front().model);
  const auto is_copy = [&](const Module& module) { return copies.contains(&module); };
  std::unordered_map<const Module*, std::vector<Weight*>> networks;
  for (Weight& weight : weights) networks[enclosing(weight.owner, is_copy)].push_back(&weight);
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): they share no weight.
  for (const auto& [copy, members] : networks) mark_heads_among(members);
}

}  // namespace rankone::routing
