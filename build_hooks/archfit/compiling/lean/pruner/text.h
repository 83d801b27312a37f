// A preprocessor's output, as lines and tokens.
#pragma once

#include <cstdlib>

#include "words.h"

using Index = uint32_t;  // of a token

struct Span {
  Index begin = 0, end = 0;
  explicit operator bool() const { return begin < end; }
};

// Where a token comes from. Later ones may lose more.
enum class Origin : uint8_t {
  kOwn,      // the package, or a library that nothing is known of: all of it stays, and may run
  kRuntime,  // CUDA's runtime, which stays since nvcc relies on it, but calls nothing of torch's
  kLibrary,  // it may lose declarations
  kTorch,    // it may also lose the bodies of functions
};

// A token's kind is its character if it has only one, or else one of these.
enum Kind : char {
  kWord = 1,
  kLiteral,
  kScope,  // ::
  kArrow,
  kOtherSign,
  kPragmaOfCode,  // it is about the code after it, and goes with that
  kUnknownPragma,
  kPadding,
};

enum class Insertion : uint8_t {
  kNothing,
  kStub,
  kInline,
  kStandIn,
  kOneParameter,
  kTwoParameters
};

struct Token {
  uint32_t begin, end;  // in the text
  uint32_t value;       // its word, or the index of the bracket that closes it
  char kind;
  Origin origin;
  bool is_system : 1;  // it is from a system header, or from a macro of one
  bool is_dropped : 1;
  Insertion insertion;  // it goes before the token
};

struct Line {
  enum : uint8_t { kCode, kMarker, kSetting } kind;  // a setting, as `#pragma pack`, always stays
  uint32_t begin, end;
  Span tokens;
};

// `# 12 "name" 1 3`: the next line is the 12th of that file, which is entered and a system header.
struct Marker {
  long number = 0;
  std::string_view name, flags;  // the flags are those after 1 or 2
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
  // With so many tokens at either end, a look ahead or behind needs no check.
  static constexpr Index kPaddingTokens = 8;

  std::string_view characters;  // a null follows them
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
  // The token after this one, or after the brackets that it opens.
  Index after(Index i) const { return (opens(i) ? tokens[i].value : i) + 1; }
  // What it adds to the depth of angle brackets.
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

  // The token before a name, but for the keyword in `a.template name<T>`.
  Index before_name(Index i) const { return i - 1 - is(i - 1, "template"); }
  // As in `a.name` and `a->name`. An arrow may also lead to a function's type.
  bool follows_a_dot(Index i) const {
    Index sign = before_name(i);
    return kind(sign) == kArrow || (kind(sign) == '.' && kind(sign - 1) != '.');
  }
  // As `b` does in `using namespace a::b;` and in `namespace c = a::b;`.
  bool ends_a_directive(Index i) const {
    if (kind(i + 1) != ';' || !is_name(i)) return false;
    while (is_name(i) || kind(i) == kScope || kind(i) == '=') --i;
    return is(i, "namespace");
  }

  // Splits at the commas that no brackets enclose.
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
