// Works out what each parameter is. python/rankone/_weights.py does the same for Python's modules.

#include "frontend/weights.h"

#include <rankone/parameters.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformerlayer.h>

#include <algorithm>
#include <cctype>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace rankone {
namespace {

namespace nn = torch::nn;
using optim::NameRole;
using optim::Weight;
using Kind = Weight::Kind;

Weight with(Weight weight, Kind kind, std::string reason, std::optional<std::string> layout = {}) {
  weight.kind = kind;
  weight.reason = std::move(reason);
  weight.layout = std::move(layout);
  return weight;
}

Weight checked_weight(const at::Tensor& param, const std::string& name, size_t position) {
  const std::string label = name.empty() ? c10::str("tensor ", position, " of the params") : name;
  TORCH_CHECK_VALUE(param.defined(), label, " is an undefined tensor");
  TORCH_CHECK_VALUE(param.is_leaf(), "can't optimize a non-leaf tensor, and ", label, " is one");
  Weight weight;
  weight.param = param;
  weight.name = name;
  weight.role = optim::role_of_name(name);
  return weight;
}

bool names_a_convolution(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name.find("conv") != std::string::npos;
}

Weight from_name_and_shape(const Weight& weight) {
  const int64_t dimensions = weight.param.dim();
  switch (weight.role) {
    case NameRole::Embedding:
      return with(weight, Kind::Other, "embedding, by its name");
    case NameRole::Head:
      return with(weight, Kind::Other, "output head, by its name");
    case NameRole::NormOrBias:
      return with(weight, Kind::Other, "norm or bias, by its name");
    default:
      break;
  }
  if (dimensions < 2) return with(weight, Kind::Other, "fewer than two dimensions");
  if (dimensions == 2) return with(weight, Kind::Hidden, "matrix");
  if (weight.role == NameRole::Experts) {
    return with(weight, Kind::Hidden, "stacked experts, by its name", "stack");
  }
  if (dimensions == 3 && names_a_convolution(weight.name)) {
    return with(weight, Kind::Hidden, "convolution, by its name", "flatten");
  }
  return with(weight, Kind::Hidden, c10::str(dimensions, " dimensions"));
}

template <class... Layers>
bool is_any(const nn::Module& module) {
  return (module.as<Layers>() || ...);
}

struct Convolution {
  int64_t in_channels;
  int64_t groups;
  bool transposed;
};

template <class Layer, class... Others>
std::optional<Convolution> first_convolution(const nn::Module& module) {
  if (const auto* layer = module.as<Layer>()) {
    const auto& options = layer->options;
    return Convolution{options.in_channels(), options.groups(), options.transposed()};
  }
  if constexpr (sizeof...(Others) > 0) return first_convolution<Others...>(module);
  return std::nullopt;
}

std::optional<Convolution> as_convolution(const nn::Module& module) {
  return first_convolution<nn::Conv1d, nn::Conv2d, nn::Conv3d, nn::ConvTranspose1d,
                           nn::ConvTranspose2d, nn::ConvTranspose3d>(module);
}

std::optional<int64_t> input_size(const nn::Module& module) {
  if (const auto* linear = module.as<nn::Linear>()) return linear->options.in_features();
  if (const auto convolution = as_convolution(module)) return convolution->in_channels;
  return std::nullopt;
}

bool class_name_ends_with(const nn::Module& module, std::initializer_list<std::string_view> ends) {
  std::string_view name = module.name();
  if (name.ends_with("Impl")) name.remove_suffix(4);
  return std::ranges::any_of(ends, [&](std::string_view end) { return name.ends_with(end); });
}

/// The fused gate and up projection has twice as many outputs as `down_proj` has inputs.
bool experts_are_transposed(const nn::Module& layer) {
  const auto params = layer.named_parameters(/*recurse=*/false);
  const at::Tensor* up = params.find("gate_up_proj");
  const at::Tensor* down = params.find("down_proj");
  return up && down && up->dim() == 3 && down->dim() == 3 && up->size(1) == down->size(2) &&
         up->size(2) == 2 * down->size(1);
}

Weight from_custom_layer(const Weight& weight, const nn::Module& layer) {
  const int64_t dimensions = weight.param.dim();
  Weight named = from_name_and_shape(weight);
  if (named.kind != Kind::Hidden) return named;
  if (std::ranges::count_if(weight.param.sizes(), [](int64_t size) { return size > 1; }) < 2) {
    return with(weight, Kind::Other, "a vector with unit dimensions");
  }
  if (dimensions == 3 && named.layout == "stack") {
    named.transposed = experts_are_transposed(layer);
    return with(named, Kind::Hidden, "stacked experts", "stack");
  }
  if (dimensions == 2 || (dimensions > 3 && weight.name.ends_with("weight"))) return named;
  return with(weight, Kind::HiddenIfLaidOut,
              c10::str(dimensions, " dimensions, in no known layer"));
}

Weight from_layer(Weight weight, const nn::Module& layer, const std::string& own_name) {
  if (weight.param.dim() < 2) return with(weight, Kind::Other, "fewer than two dimensions");
  if (is_any<nn::Embedding, nn::EmbeddingBag>(layer) ||
      class_name_ends_with(layer, {"Embedding"})) {
    return with(weight, Kind::Other, "embedding");
  }
  if (class_name_ends_with(layer, {"Norm", "Norm1d", "Norm2d", "Norm3d"}) ||
      optim::role_of_name(own_name) == NameRole::NormOrBias) {
    return with(weight, Kind::Other, "norm or bias");
  }
  if (weight.role == NameRole::Head) return with(weight, Kind::Other, "output head");
  if (is_any<nn::Linear>(layer)) return with(weight, Kind::Hidden, "linear");
  const auto convolution = as_convolution(layer);
  if (!convolution) return from_custom_layer(weight, layer);
  if (convolution->groups > 1 && convolution->groups == convolution->in_channels) {
    return with(weight, Kind::Other, "depthwise convolution, which mixes no channels");
  }
  weight.transposed = convolution->transposed;
  return with(weight, Kind::Hidden, "convolution", "flatten");
}

/// A module, its parent and its dotted path, which is empty or ends in a dot.
struct Place {
  const nn::Module* layer;
  const nn::Module* block;
  std::string prefix;
};

void collect(const Place& place, std::vector<Place>& places) {
  places.push_back(place);
  for (const auto& child : place.layer->named_children()) {
    collect({child.value().get(), place.layer, place.prefix + child.key() + '.'}, places);
  }
}

Weight::Surroundings surroundings_of(const Place& place) {
  const auto siblings = place.block->named_children();
  Weight::Surroundings found{input_size(*place.layer), {}, siblings.contains("q_attn")};
  for (const char* name :
       {"o_proj", "out_proj", "c_proj", "proj", "projection", "dense", "Wo", "wo"}) {
    if (siblings.contains(name) && !found.output_projection_inputs) {
      found.output_projection_inputs = input_size(*siblings[name]);
    }
  }
  return found;
}

/// True of "layers.3.up.", and not of "net.3.".
bool is_inside_numbered_block(std::string_view prefix) {
  const auto is_digit = [](unsigned char c) { return std::isdigit(c) != 0; };
  bool follows_number = false;
  for (size_t dot = prefix.find('.'); dot != std::string_view::npos; dot = prefix.find('.')) {
    const bool is_number = std::ranges::all_of(prefix.substr(0, dot), is_digit);
    if (follows_number && !is_number) return true;
    follows_number = is_number;
    prefix.remove_prefix(dot + 1);
  }
  return false;
}

/// A plain network that names no head ends in one, unless it ends in a block of layers.
void mark_last_linear(std::vector<Weight>& weights, const Place& last_hidden) {
  const auto is_hidden = [](const Weight& weight) { return weight.kind == Kind::Hidden; };
  const auto is_head = [](const Weight& weight) { return weight.role == NameRole::Head; };
  const bool is_in_block =
      is_any<nn::MultiheadAttention, nn::TransformerEncoderLayer, nn::TransformerDecoderLayer>(
          *last_hidden.block) ||
      is_inside_numbered_block(last_hidden.prefix);
  if (!is_any<nn::Linear>(*last_hidden.layer) || is_in_block ||
      std::ranges::any_of(weights, is_head) || std::ranges::count_if(weights, is_hidden) < 2) {
    return;
  }
  Weight& last = *std::find_if(weights.rbegin(), weights.rend(), is_hidden);
  if (last.role == NameRole::Other) last = with(last, Kind::Other, "output head");
}

/// Lists each tensor once. One that is hidden under only some of its names is not hidden.
std::shared_ptr<const std::vector<Weight>> without_repeats(const std::vector<Weight>& weights) {
  std::vector<Weight> unique;
  std::unordered_map<const void*, size_t> positions;
  for (const Weight& weight : weights) {
    const auto [found, is_new] =
        positions.emplace(weight.param.unsafeGetTensorImpl(), unique.size());
    if (is_new) unique.push_back(weight);
    Weight& first = unique[found->second];
    if (first.kind == Kind::Hidden && weight.kind != Kind::Hidden) {
      first = with(first, Kind::Other, c10::str("tied to ", weight.name, " (", weight.reason, ")"));
    }
  }
  return std::make_shared<const std::vector<Weight>>(std::move(unique));
}

}  // namespace

Parameters::Parameters(const nn::Module& module) {
  std::vector<Place> places;
  collect({&module, &module, ""}, places);
  std::vector<Weight> weights;
  const Place* last_hidden = nullptr;
  for (const Place& place : places) {
    for (const auto& item : place.layer->named_parameters(/*recurse=*/false)) {
      Weight weight = checked_weight(item.value(), place.prefix + item.key(), weights.size());
      weight = from_layer(weight, *place.layer, item.key());
      if (weight.kind == Kind::Hidden) {
        weight.surroundings = surroundings_of(place);
        last_hidden = &place;
      }
      weights.push_back(std::move(weight));
    }
  }
  if (last_hidden) mark_last_linear(weights, *last_hidden);
  weights_ = without_repeats(weights);
}

Parameters::Parameters(const torch::OrderedDict<std::string, at::Tensor>& named) {
  std::vector<Weight> weights;
  weights.reserve(named.size());
  for (const auto& item : named) {
    weights.push_back(
        from_name_and_shape(checked_weight(item.value(), item.key(), weights.size())));
  }
  weights_ = without_repeats(weights);
}

Parameters::Parameters(const std::vector<at::Tensor>& tensors) {
  std::vector<Weight> weights;
  weights.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    weights.push_back(from_name_and_shape(checked_weight(tensor, "", weights.size())));
  }
  weights_ = without_repeats(weights);
}

}  // namespace rankone
