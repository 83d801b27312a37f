// Applies the decisions to the tokens: marks those to drop, and what to insert in their place.
#pragma once

#include "signatures.h"

inline void drop(Text& text, Span span) {
  for (Index i = span.begin; i < span.end; ++i) text.tokens[i].is_dropped = true;
}

inline void stub(const Entry& entry) {
  Text& text = *entry.text;
  drop(text, entry.body);
  text.tokens[entry.body.begin].insertion = Insertion::kStub;
  // Drop the parameters' names too, or the compiler would warn that they are unused.
  for (Span parameter : text.split(entry.parameters))
    if (Index name = name_of_parameter(text, parameter))
      text.tokens[name].is_dropped = !text.mentions({name + 1, entry.body.begin}, text.word(name));
}

// Replaces a dropped overload with an uncallable declaration of the same name, which still hides
// functions of that name in enclosing namespaces.
inline void leave_placeholder(const Entry& entry) {
  Text& text = *entry.text;
  Index bracket = entry.parameters.begin - 1;
  drop(text, {entry.tokens.begin, entry.name});
  drop(text, {bracket, entry.tokens.end});
  text.tokens[entry.name].insertion = Insertion::kPlaceholder;
  bool is_unary = text.split(entry.parameters).size() == 1;
  text.tokens[bracket].insertion = is_unary ? Insertion::kOneParameter : Insertion::kTwoParameters;
}

inline void edit_texts(const Outline& outline) {
  const std::vector<Entry>& entries = outline.entries;
  for (size_t i = 0; i < entries.size(); i = entries[i].is_kept ? i + 1 : entries[i].members_end) {
    const Entry& entry = entries[i];
    if (!entry.is_kept)
      entry.needs_placeholder ? leave_placeholder(entry) : drop(*entry.text, entry.tokens);
    else if (entry.is_stubbed)
      stub(entry);
    else if (entry.becomes_inline)
      entry.text->tokens[entry.tokens.begin].insertion = Insertion::kInline;
  }
  for (const Reopening& space : outline.reopenings) {
    int i = space.first;
    while (i < space.end && !entries[i].is_kept && !entries[i].needs_placeholder)
      i = entries[i].members_end;
    if (i == space.end) drop(*space.text, space.tokens);
  }
}
