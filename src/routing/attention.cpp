#include "routing/attention.h"

namespace rankone::routing {
namespace {

bool name_has(const Weight& weight, Vocabulary components) {
  // An adapter's first factor feeds all the parts alike.
  return has_component(weight.name, components) && !has_component(weight.name, {"lora_a"});
}

bool names_key_and_value(const Weight& weight) {
  return name_has(weight, {"kv", "to_kv", "kv_proj"});
}

/// Layers of these names interleave their parts, and models differ in how.
bool names_interleaved_parts(const Weight& weight) {
  return name_has(weight, {"query_key_value", "linear_qkv"});
}

bool is_torchs(const Weight& weight) {
  return weight.layer && base_layer(*weight.layer).is({"nn.MultiheadAttention"});
}

std::optional<int64_t> input_size(const Module* layer) {
  return layer ? layer->integer({"in_features", "nx", "in_channels"}) : std::nullopt;
}

bool class_starts_with(const Module& block, Vocabulary starts) {
  return std::ranges::any_of(block.classes, [&](const std::string& own) {
    return std::ranges::any_of(starts, [&](auto start) { return own.starts_with(start); });
  });
}

/// How many times (query, key, value) repeats along the outputs, or 0 if that is not known.
int64_t repeats_of(const Weight& weight, const Module& block, int64_t query, int64_t key) {
  // CodeGen shuffles its parts, and timm's layers with a `key_dim` have values of another width.
  if (class_starts_with(block, {"CodeGen"}) || block.integer({"key_dim"})) return 0;
  if (block.integer({"head_first"}) != 1 &&
      !class_starts_with(
          block, {"GPTNeoX", "GPTBigCode", "Bloom", "Persimmon", "Falcon", "MiniMaxLightning"})) {
    return names_interleaved_parts(weight) ? 0 : 1;
  }
  const auto heads = block.integer(
      {"num_heads", "num_attention_heads", "config.num_heads", "config.num_attention_heads"});
  return key * heads.value_or(0) / query;
}

}  // namespace

bool is_fused(const Weight& weight) {
  return weight.named == NameRole::QueryKeyValue || names_key_and_value(weight) ||
         names_interleaved_parts(weight) || (is_torchs(weight) && name_has(weight, {"lora_b"}));
}

bool is_stored_transposed(const Weight& weight) {
  if (weight.layer || weight.shape.size() != 2) return weight.transposed;
  const int64_t rows = weight.shape[0];
  return weight.name.ends_with("c_attn.weight") &&
         (weight.shape[1] == 2 * rows || weight.shape[1] == 3 * rows);
}

std::vector<Part> fused_parts(const Weight& weight, bool transposed) {
  const int64_t outputs = weight.shape[transposed ? 1 : 0];
  if (is_torchs(weight)) return {{outputs / 3, true}, {outputs / 3, true}, {outputs / 3, false}};
  const int64_t inputs = input_size(weight.layer).value_or(weight.shape[transposed ? 0 : 1]);
  const Module unknown;
  const Module& block = weight.layer && weight.layer->parent ? *weight.layer->parent : unknown;
  // The output projection takes what the queries attend to, so it has the queries' width.
  const auto known_width = input_size(
      block.child({"o_proj", "out_proj", "c_proj", "proj", "projection", "dense", "Wo", "wo"}));
  const int64_t query = known_width.value_or(inputs);

  // GPT-2's cross-attention keeps only the key and the value in `c_attn`.
  if (names_key_and_value(weight) || block.child({"q_attn"}) ||
      (!weight.layer && name_has(weight, {"c_attn"}) && outputs == 2 * query)) {
    if (outputs != 2 * query) return {};
    return {{query, true}, {query, false}};
  }
  const int64_t key = (outputs - query) / 2;
  if (key <= 0 || query <= 0 || query + 2 * key != outputs || query % key != 0) return {};
  // Where equal thirds fit as well, that width may be some other layer's.
  const bool may_be_thirds = outputs == 3 * inputs && !block.integer({"num_key_value_groups"});
  if (key != query && (!known_width || may_be_thirds)) return {};
  const int64_t repeats = repeats_of(weight, block, query, key);
  std::vector<Part> parts;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    parts.insert(parts.end(),
                 {{query / repeats, true}, {key / repeats, true}, {key / repeats, false}});
  }
  return parts;
}

}  // namespace rankone::routing
