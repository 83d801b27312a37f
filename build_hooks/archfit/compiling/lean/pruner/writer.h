// Writes a text without its dropped tokens. Every other token keeps its file and line.
#pragma once

#include <cstdio>

#include "text.h"

inline std::string_view text_of(Insertion insertion) {
  switch (insertion) {
    case Insertion::kStub:  // no assembler knows this directive
      return "{ asm volatile(\".archfit_stub\"); __builtin_unreachable(); }";
    case Insertion::kInline:
      return "inline ";
    case Insertion::kPlaceholder:  // nothing can call it, since its T cannot be deduced
      return "template <class T> void ";
    case Insertion::kOneParameter:
      return "(typename T::archfit_none&);";
    case Insertion::kTwoParameters:
      return "(typename T::archfit_none&, int);";
    default:
      return "";
  }
}

class Writer {
 public:
  Writer(const Text& text, FILE* file) : text_(text), file_(file) {}

  void write() {
    for (const Line& line : text_.lines) {
      std::string_view characters = text_.slice(line.begin, line.end);
      if (line.kind == Line::kMarker) {
        follow(Marker::in(characters), characters);
        continue;
      }
      if (line.kind == Line::kSetting || has_tokens_left(line)) write_line(line);
      place_.number += newlines_in(characters) + 1;
    }
    write_pending_moves();
  }

 private:
  // Records that the preprocessor entered or left a header.
  struct Move {
    Marker from, to;
  };

  static long newlines_in(std::string_view characters) {
    long count = 0;
    for (char c : characters) count += c == '\n';
    return count;
  }

  void put(std::string_view characters) { fwrite(characters.data(), 1, characters.size(), file_); }

  void put_line(std::string_view characters) {
    put(characters);
    put("\n");
  }

  bool has_tokens_left(const Line& line) const {
    for (Index i = line.tokens.begin; i < line.tokens.end; ++i)
      if (!text_.tokens[i].is_dropped || text_.tokens[i].insertion != Insertion::kNothing)
        return true;
    return false;
  }

  // Handles a line marker. Moves into and out of headers are written only when a line needs them.
  void follow(const Marker& marker, std::string_view characters) {
    has_entered_a_header_ |= marker.enters;
    if (!has_entered_a_header_) {  // the first markers name the source and the working directory
      put_line(characters);
      written_ = marker;
    } else if (marker.leaves && !moves_.empty() && moves_.back().to.enters) {
      moves_.pop_back();  // all of that header was dropped
    } else if (marker.enters || marker.leaves) {
      moves_.push_back({place_, marker});
    }
    place_ = marker;
  }

  void put_marker(const Marker& marker, const char* move) {
    fprintf(file_, "# %ld \"%.*s\"%s", marker.number, int(marker.name.size()), marker.name.data(),
            move);
    put_line(marker.flags);
    written_ = marker;
  }

  void go_to(const Marker& place) {
    long gap = place.number - written_.number;
    if (gap < 0 || gap > 16 || place.name != written_.name || place.flags != written_.flags)
      return put_marker(place, "");
    for (; written_.number < place.number; ++written_.number) put("\n");
  }

  // Writes the pending moves.
  void write_pending_moves() {
    for (const Move& move : moves_) {
      if (move.to.enters) go_to(move.from);
      put_marker(move.to, move.to.enters ? " 1" : " 2");
    }
    moves_.clear();
  }

  void write_line(const Line& line) {
    write_pending_moves();
    go_to(place_);
    uint32_t at = line.begin;
    for (Index i = line.tokens.begin; i < line.tokens.end; ++i) {
      const Token& token = text_.tokens[i];
      if (!token.is_dropped && token.insertion == Insertion::kNothing) continue;
      put(text_.slice(at, token.begin));
      at = token.is_dropped ? token.end : token.begin;
      put(text_of(token.insertion));
      for (char c : text_.slice(token.begin, at)) fputc(c == '\n' ? c : ' ', file_);
    }
    put_line(text_.slice(at, line.end));
    written_.number += newlines_in(text_.slice(line.begin, line.end)) + 1;
  }

  const Text& text_;
  FILE* file_;
  // The next line's position in the input, and its position according to the output so far.
  Marker place_, written_;
  std::vector<Move> moves_;  // not written yet
  bool has_entered_a_header_ = false;
};
