// Represents a preprocessor's output as lines and tokens.
#pragma once

#include <cstdlib>

#include "words.h"

using Index = uint32_t;  // a position in Text::tokens

struct Span {
  Index begin = 0, end = 0;
  explicit operator bool() const { return begin < end; }
};

// Says which kind of file a token comes from. Each value allows more pruning than the one before.
enum class Origin : uint8_t {
  kOwn,      // the package or an unknown library: all of its code is kept, and may run
  kRuntime,  // CUDA's runtime: kept because nvcc relies on it, but it never calls torch
  kLibrary,  // a known library: unused declarations are dropped
  kTorch,    // torch or pybind11: unused function bodies are also stubbed
};

// A one-character punctuator's kind is that character. Other tokens have one of these kinds.
enum Kind : char {
  kWord = 1,
  kLiteral,
  kScope,  // ::
  kArrow,
  kOtherPunctuator,
  kCodePragma,  // a pragma that is kept or dropped with the code after it
  kUnknownPragma,
  kPadding,
};

// Says what the writer inserts before a token. `text_of` in writer.h has the texts.
enum class Insertion : uint8_t {
  kNothing,
  kStub,
  kInline,
  kPlaceholder,
  kOneParameter,
  kTwoParameters
};

struct Token {
  uint32_t begin, end;  // offsets in Text::characters
  uint32_t value;       // a word's number, or an opening bracket's closing token
  char kind;
  Origin origin;
  bool is_system : 1;  // from a system header, or from a macro defined in one
  bool is_dropped : 1;
  Insertion insertion;
};

struct Line {
  // A setting, such as `#pragma pack`, is always kept.
  enum : uint8_t { kCode, kMarker, kSetting } kind;
  uint32_t begin, end;
  Span tokens;
};

// A line marker. `# 12 "name" 1 3` says that the next line is line 12 of that file, which is being
// entered (1) and is a system header (3).
struct Marker {
  long number = 0;
  std::string_view name, flags;  // `flags` omits the leading 1 or 2
  bool enters = false, leaves = false;

  static Marker in(std::string_view line) {
    size_t open = line.find('"'), close = line.rfind('"');
    std::string_view flags = line.substr(close + 1), first = flags.substr(0, 2);
    bool enters = first == " 1", leaves = first == " 2";
    return {std::atol(line.data() + 1), line.substr(open + 1, close - open - 1),
            flags.substr(enters || leaves ? 2 : 0), enters, leaves};
  }
};

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

struct Text {
  // This many padding tokens at each end let lookahead and lookbehind skip bounds checks.
  static constexpr Index kPaddingTokens = 8;

  std::string_view characters;  // followed by a null character
  Words& words;
  std::vector<Token> tokens;
  std::vector<Line> lines;
  std::vector<Word> words_of_pragmas;

  Span all() const { return {kPaddingTokens, Index(tokens.size()) - kPaddingTokens}; }
  std::string_view slice(uint32_t begin, uint32_t end) const {
    return {characters.data() + begin, end - begin};
  }
  std::string_view spelling(Index i) const { return slice(tokens[i].begin, tokens[i].end); }
  char kind(Index i) const { return tokens[i].kind; }
  Word word(Index i) const { return kind(i) == kWord ? tokens[i].value : kNoWord; }
  bool is(Index i, std::string_view text) const { return spelling(i) == text; }
  bool has(Index i, uint32_t any_trait) const { return words.has(word(i), any_trait); }
  bool is_name(Index i) const { return kind(i) == kWord && !has(i, kKeyword); }
  bool opens(Index i) const { return kind(i) == '(' || kind(i) == '[' || kind(i) == '{'; }
  // Returns the next token, or if token `i` opens a bracket, the one after its closing bracket.
  Index after(Index i) const { return (opens(i) ? tokens[i].value : i) + 1; }
  // Returns how token `i` changes the depth of angle brackets.
  int angle(Index i) const { return (kind(i) == '<') - (kind(i) == '>'); }

  bool contains(Span span, char sign) const {
    for (Index i = span.begin; i < span.end; ++i)
      if (kind(i) == sign) return true;
    return false;
  }
  bool mentions(Span span, Word name) const {
    for (Index i = span.begin; i < span.end; ++i)
      if (word(i) == name) return true;
    return false;
  }

  // Returns the token before a name, skipping the keyword in `a.template name<T>`.
  Index before_name(Index i) const { return i - 1 - is(i - 1, "template"); }
  // Returns whether token `i` follows `.` or `->`. Such an arrow may also start a return type.
  bool follows_a_dot(Index i) const {
    Index sign = before_name(i);
    return kind(sign) == kArrow || (kind(sign) == '.' && kind(sign - 1) != '.');
  }
  // Returns whether token `i` is the `b` in `using namespace a::b;` or `namespace c = a::b;`.
  bool ends_a_directive(Index i) const {
    if (kind(i + 1) != ';' || !is_name(i)) return false;
    while (is_name(i) || kind(i) == kScope || kind(i) == '=') --i;
    return is(i, "namespace");
  }

  // Splits a list at its top-level commas.
  std::vector<Span> split(Span list) const {
    std::vector<Span> parts;
    int depth = 0;
    for (Index begin = list.begin, i = begin; i < list.end;) {
      depth += angle(i);
      bool is_comma = depth == 0 && kind(i) == ',';
      i = after(i);
      if (!is_comma && i < list.end) continue;
      parts.push_back({begin, i - is_comma});
      begin = i;
    }
    return parts;
  }
};
