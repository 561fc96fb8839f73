#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

// Takes dotted names apart.
namespace rankone::routing {

using Words = std::vector<std::string>;
using Vocabulary = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view word, Vocabulary vocabulary) {
  return std::ranges::find(vocabulary, word) != vocabulary.end();
}

inline bool has_one_of(const Words& words, Vocabulary vocabulary) {
  return std::ranges::any_of(words, [&](const auto& word) { return is_one_of(word, vocabulary); });
}

inline bool is_index(std::string_view component) {
  return component.find_first_not_of("0123456789") == std::string_view::npos;
}

inline Words split_lowercase(std::string_view text, char separator = '.') {
  Words pieces(1);
  for (const char letter : text) {
    if (letter == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter;
    }
  }
  return pieces;
}

/// "pos_embed2" gives {"pos", "embed"}. The result is never empty.
inline Words words_of(std::string_view component) {
  Words words = split_lowercase(component, '_');
  for (auto& word : words) word.erase(word.find_last_not_of("0123456789") + 1);
  std::erase(words, "");
  if (words.empty()) words.emplace_back();
  return words;
}

/// True of "layers.3.up", and not of "net.3".
inline bool is_inside_numbered_block(const Words& path) {
  return !std::ranges::is_sorted(path, {}, is_index);
}

}  // namespace rankone::routing
