#include "routing/names.h"

#include <algorithm>
#include <string>
#include <vector>

namespace rankone::routing {
namespace {

/// The components that lead to the layer a tensor belongs to, without what torch's wrappers and
/// parametrizations and PEFT's adapters put after the layer's name.
Words layer_path(Words path) {
  const auto is_adapter = [](const std::string& component) {
    return component.starts_with("lora_") || component == "modules_to_save";
  };
  path.erase(std::ranges::find_if(path, is_adapter), path.end());
  std::erase_if(path, [](const std::string& component) {
    return is_one_of(component,
                     {"weight", "weight_orig", "weight_v", "parametrizations", "original",
                      "original1", "base_layer", "original_module", "_orig_mod",
                      "_fsdp_wrapped_module", "_checkpoint_wrapped_module"});
  });
  return path;
}

bool is_norm_or_bias(std::string_view layer) {
  // Weight normalization keeps its gain in `weight_g` or `original0`.
  if (is_one_of(layer, {"weight_g", "original0", "a_log"})) return true;
  const Words words = words_of(layer);
  if (is_one_of(words.back(), {"proj", "projection", "linear", "conv", "fc"})) return false;
  return has_one_of(words, {"bias", "biases", "ln", "bn", "gamma", "beta", "gain", "scale"}) ||
         std::ranges::any_of(words, [](const auto& word) { return word.ends_with("norm"); });
}

NameRole attention_role(std::string_view layer) {
  // "query_key_value" is left out: its users interleave the three parts head by head.
  if (is_one_of(layer, {"c_attn", "in_proj_weight", "w_pack", "att_proj"})) {
    return NameRole::QueryKeyValue;
  }
  Words words = words_of(layer);
  std::erase_if(words, [](const std::string& word) {
    return is_one_of(word, {"proj", "projection", "lin", "linear", "dense", "fc", "layer", "attn",
                            "weight", "to", "w", "a", "b", "c"});
  });
  if (words.size() != 1) return NameRole::Other;
  if (is_one_of(words[0], {"q", "wq", "query"})) return NameRole::Query;
  if (is_one_of(words[0], {"k", "wk", "key"})) return NameRole::Key;
  if (is_one_of(words[0], {"qkv", "wqkv"})) return NameRole::QueryKeyValue;
  return NameRole::Other;
}

bool names_a_head(std::string_view component) {
  const Words words = words_of(component);
  if (has_one_of(words, {"multi", "attn", "attention"})) return false;
  return is_one_of(words.back(), {"head", "classifier", "logits", "unembed", "unembedding"}) ||
         is_one_of(component, {"head_dist", "embed_out", "score", "qa_outputs", "seq_relationship",
                               "vocab_projector"});
}

bool is_head(const Words& path) {
  if (names_a_head(path.back())) return true;
  // "head.fc", "classifier.1"
  if (path.size() > 1 && names_a_head(path[path.size() - 2])) return true;
  // These also name hidden layers, but then inside a numbered or named block.
  return is_one_of(path.back(), {"fc", "output", "decoder", "output_layer", "output_projection",
                                 "final_layer", "proj_out"}) &&
         std::ranges::none_of(path, [](const std::string& component) {
           return is_index(component) ||
                  has_one_of(words_of(component), {"mlp", "ffn", "attn", "attention", "block"});
         });
}

bool is_embedding(std::string_view layer) {
  const Words words = words_of(layer);
  if (has_one_of(words, {"proj", "projection", "project", "projector", "linear", "dense", "mapping",
                         "patch", "to"})) {
    return false;
  }
  return has_one_of(words, {"emb", "embed", "embeds", "embedding", "embeddings", "embedder", "pos",
                            "position", "positions", "positional"}) ||
         is_one_of(words.back(), {"token", "tokens"}) ||
         is_one_of(layer, {"wte", "wpe", "shared", "cls", "latent", "latents", "codebook"});
}

/// "experts.3.w1" is one expert's matrix; "experts.w1" holds them all.
bool is_expert_stack(const Words& path) {
  for (auto component = path.rbegin(); component != path.rend(); ++component) {
    if (is_index(*component)) return false;
    if (has_one_of(words_of(*component), {"experts"})) return true;
  }
  return false;
}

}  // namespace

bool has_component(std::string_view name, Vocabulary components) {
  return has_one_of(split_lowercase(name, '.'), components);
}

bool names_a_convolution(std::string_view name) {
  return split_lowercase(name, ' ').back().find("conv") != std::string::npos;
}

NameRole role_of_name(std::string_view name) {
  const Words components = split_lowercase(name, '.');
  if (components.back() == "bias") return NameRole::NormOrBias;
  if (has_one_of(components, {"lora_embedding_a", "lora_embedding_b"})) return NameRole::Embedding;
  const Words path = layer_path(components);
  if (path.empty()) return NameRole::Other;

  if (is_norm_or_bias(path.back())) return NameRole::NormOrBias;
  if (const NameRole role = attention_role(path.back()); role != NameRole::Other) {
    // An adapter's first factor feeds query, key and value alike, so it has no parts.
    const bool shared = role == NameRole::QueryKeyValue && has_one_of(components, {"lora_a"});
    return shared ? NameRole::Other : role;
  }
  if (is_head(path)) return NameRole::Head;
  if (is_embedding(path.back())) return NameRole::Embedding;
  return is_expert_stack(path) ? NameRole::Experts : NameRole::Other;
}

}  // namespace rankone::routing
