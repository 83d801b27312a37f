// Splits a preprocessor's output into lines and tokens.
#pragma once

#include "text.h"

// Gives an origin to the files whose paths start with `text`. The first matching prefix wins.
struct Prefix {
  std::string_view text;
  Origin origin;
};

class Lexer {
 public:
  Lexer(Text& text, const std::vector<Prefix>& prefixes) : text_(text), prefixes_(prefixes) {}

  void read() {
    text_.tokens.reserve(text_.characters.size() / 4);
    pad();
    while (!is_done()) read_line();
    if (!open_.empty()) throw CannotPrune{"its brackets do not match"};
    at_ = 0;
    pad();
  }

 private:
  static bool is_digit(char c) { return c >= '0' && c <= '9'; }
  static bool is_in_word(char c) {
    bool is_letter = (c | 32) >= 'a' && (c | 32) <= 'z';
    return is_letter || is_digit(c) || c == '_' || c == '$' || c == '\\' || c & 128;
  }

  bool is_done() const { return at_ >= text_.characters.size(); }
  char peek(uint32_t ahead = 0) const { return text_.characters.data()[at_ + ahead]; }
  uint32_t place_of(char c) const {
    size_t found = text_.characters.find(c, at_);
    return found == std::string_view::npos ? text_.characters.size() : found;
  }
  void push(char kind, uint32_t begin, uint32_t value = 0) {
    text_.tokens.push_back(
        {begin, at_, value, kind, origin_, is_system_, false, Insertion::kNothing});
  }
  void pad() {
    for (Index i = 0; i < Text::kPaddingTokens; ++i) push(kPadding, 0);
  }

  void read_line() {
    Line line{Line::kCode, at_, 0, {Index(text_.tokens.size())}};
    while (peek() == ' ' || peek() == '\t') ++at_;
    if (peek() == '#') read_directive(line);
    while (!is_done() && peek() != '\n') read_token();
    line.end = at_++;
    line.tokens.end = text_.tokens.size();
    text_.lines.push_back(line);
  }

  void read_directive(Line& line) {
    uint32_t begin = at_;
    at_ = place_of('\n');
    std::string_view directive = text_.slice(begin, at_);
    if (directive.size() > 2 && directive[1] == ' ' && is_digit(directive[2])) {
      line.kind = Line::kMarker;
      return follow(Marker::in(directive));
    }
    if (is_setting(directive))
      line.kind = Line::kSetting;
    else
      push(is_about_code(directive) ? kCodePragma : kUnknownPragma, begin);
    for (size_t at = 0, end = 0; at < directive.size(); at = ++end) {
      while (end < directive.size() && is_in_word(directive[end])) ++end;
      if (end > at) text_.words_of_pragmas.push_back(number(directive.substr(at, end - at)));
    }
  }

  void follow(const Marker& marker) {
    is_system_ = !marker.flags.empty();
    origin_ = origin_of(marker.name);
  }

  Origin origin_of(std::string_view file) const {
    for (const Prefix& prefix : prefixes_)
      if (starts_with(file, prefix.text)) return prefix.origin;
    return Origin::kOwn;
  }

  static bool is_pragma(std::string_view line, std::initializer_list<std::string_view> names) {
    constexpr std::string_view kStart = "#pragma ";
    for (std::string_view name : names)
      if (starts_with(line, kStart) && starts_with(line.substr(kStart.size()), name)) return true;
    return false;
  }
  static bool is_setting(std::string_view line) {
    return is_pragma(line, {"GCC diagnostic", "clang diagnostic", "nv_diag", "diag_", "warning",
                            "GCC visibility", "GCC push_options", "GCC pop_options", "GCC target",
                            "GCC optimize", "GCC system_header", "pack", "once", "message"});
  }
  static bool is_about_code(std::string_view line) {
    return is_pragma(
        line, {"unroll", "GCC unroll", "GCC ivdep", "nv_exec_check_disable", "hd_warning_disable",
               "omp parallel", "omp for", "omp simd", "omp atomic", "omp critical", "omp barrier"});
  }

  Word number(std::string_view word) { return text_.words.number(word); }

  void read_token() {
    uint32_t begin = at_;
    char c = peek();
    if (c == ' ' || c == '\t' || c == '\r' || c == '\f' || c == '\v') {
      ++at_;
    } else if (is_digit(c)) {
      while (is_in_word(peek()) || peek() == '.' || (peek() == '\'' && is_in_word(peek(1)))) ++at_;
      push(kLiteral, begin);
    } else if (is_in_word(c)) {
      read_word();
    } else if (c == '"' || c == '\'') {
      for (++at_; !is_done() && peek() != c && peek() != '\n';)
        at_ += peek() == '\\' && peek(1) ? 2 : 1;
      at_ += peek() == c;
      push(kLiteral, begin);
    } else if (c == '/' && (peek(1) == '/' || peek(1) == '*')) {
      throw CannotPrune{"its preprocessor kept the comments"};
    } else {
      read_punctuator();
    }
  }

  void read_word() {
    uint32_t begin = at_;
    while (is_in_word(peek())) ++at_;
    std::string_view word = text_.slice(begin, at_);
    bool is_raw = peek() == '"' &&
                  (word == "R" || word == "LR" || word == "uR" || word == "UR" || word == "u8R");
    if (!is_raw) return push(kWord, begin, number(word));
    std::string_view delimiter = text_.slice(at_ + 1, place_of('('));
    do {
      at_ = place_of(')') + 1;
      if (is_done()) throw CannotPrune{"a raw string does not end"};
    } while (!starts_with(text_.characters.substr(at_), delimiter) ||
             peek(delimiter.size()) != '"');
    at_ += delimiter.size() + 1;
    push(kLiteral, begin);
  }

  // Reads a punctuator. `>>` is two tokens, since it usually closes two template argument lists.
  void read_punctuator() {
    uint32_t begin = at_++;
    char c = text_.characters[begin], next = peek(), kind = c;
    bool follows_angle = begin && text_.characters[begin - 1] == '>';
    bool compares =
        next == '=' && (c == '<' || c == '=' || c == '!' || (c == '>' && !follows_angle));
    if (c == ':' && next == ':') {
      kind = kScope;
    } else if (c == '-' && next == '>') {
      kind = kArrow;
    } else if (compares || (c == next && (c == '<' || c == '-'))) {
      kind = kOtherPunctuator;
    } else if ((c == '<' && (next == '%' || (next == ':' && peek(1) != ':'))) ||
               (c == '%' && next == ':')) {
      throw CannotPrune{"it has a digraph"};
    }
    at_ += kind != c;
    at_ += c == '<' && next == '=' && peek() == '>';
    push(kind, begin);
    Index index = text_.tokens.size() - 1;
    if (text_.opens(index)) {
      open_.push_back(index);
    } else if (c == ')' || c == ']' || c == '}') {
      if (open_.empty()) throw CannotPrune{"its brackets do not match"};
      text_.tokens[open_.back()].value = index;
      open_.pop_back();
    }
  }

  Text& text_;
  const std::vector<Prefix>& prefixes_;
  uint32_t at_ = 0;
  Origin origin_ = Origin::kOwn;
  bool is_system_ = false;
  std::vector<Index> open_;  // the brackets that are not closed yet
};
