// Finds the classes that a specialization or an overload needs in order to match. If the kept text
// never names such a class, the declaration can be dropped.
#pragma once

#include "outline.h"

// Returns whether a word names a class and no alias. Only then does the word's absence prove that
// the type is unused, since an alias's type can be reached by another name.
inline bool names_only_classes(const Text& text, Index at) {
  return text.has(at, kNamesAClass) && !text.has(at, kNamesAnAlias);
}

inline Index end_before_default(const Text& text, Span parameter) {
  Index end = parameter.begin;
  for (int depth = 0; end < parameter.end && (depth || text.kind(end) != '=');
       end = text.after(end))
    depth += text.angle(end);
  return end;
}

// Returns the token that names a parameter, or 0 if it may have no name.
inline Index name_of_parameter(const Text& text, Span parameter) {
  Index end = end_before_default(text, parameter);
  if (end < parameter.begin + 2 || !text.is_name(end - 1)) return 0;
  char before = text.kind(end - 2);
  bool follows_a_type = before == '*' || before == '&' || before == '>' || before == '.' ||
                        text.is_name(end - 2) || text.has(end - 2, kBuiltinType);
  return follows_a_type ? end - 1 : 0;
}

inline bool is_template_parameter(const Entry& entry, Word word) {
  const Text& text = *entry.text;
  for (Span one : text.split(entry.template_parameters))
    if (word && text.word(end_before_default(text, one) - 1) == word) return true;
  return false;
}

// Returns the token `Class` if the type is exactly `ns::Class` or `ns::Class<...>`, or else 0.
inline Index plain_class(const Entry& entry, Span type) {
  const Text& text = *entry.text;
  Index at = type.begin + (text.kind(type.begin) == kScope);
  while (text.has(at, kNamesANamespace) && !text.has(at, kNamesAClass) &&
         text.kind(at + 1) == kScope)
    at += 2;
  if (at >= type.end || !names_only_classes(text, at)) return 0;
  if (is_template_parameter(entry, text.word(at))) return 0;
  int depth = 0;
  for (Index i = at + 1; i < type.end; i = text.after(i))
    if ((depth += text.angle(i)) == 0 && i + 1 != type.end) return 0;
  return at + 1 == type.end || text.kind(at + 1) == '<' ? at : 0;
}

// Returns the classes among the template arguments of a class's specialization.
inline std::vector<Index> specialized_for(const Entry& entry) {
  std::vector<Index> classes;
  if (entry.form == Entry::kClass && entry.parent == kNone)
    for (Span argument : entry.text->split(entry.arguments)) {
      Index at = plain_class(entry, argument);
      if (at && !entry.text->has(at, kNamesAValue)) classes.push_back(at);
    }
  return classes;
}

// Returns a parameter's type, without `const`, `&` and the parameter's name.
inline Span bare_type(const Text& text, Span parameter) {
  parameter.begin += text.is(parameter.begin, "const");
  parameter.end -= parameter.end > parameter.begin + 1 && text.is_name(parameter.end - 1) &&
                   text.kind(parameter.end - 2) != kScope;
  while (parameter && text.kind(parameter.end - 1) == '&') --parameter.end;
  return parameter;
}

// Returns the classes of an operator's parameters that allow no implicit conversion, so that a
// caller must have an object of each. That is true of a `Class<T>` whose T is deduced. It is also
// true of a class with no converting constructor, unless some class converts to any type.
inline std::vector<Index> exact_operands(const Entry& entry, bool anything_converts) {
  const Text& text = *entry.text;
  std::vector<Index> classes;
  bool takes_braces = text.kind(entry.parameters.begin - 2) == '=' || text.is(entry.name + 2, "<=");
  if (takes_braces) return classes;  // as in `a += {1, 2}`
  for (Span parameter : text.split(entry.parameters)) {
    Index at = plain_class(entry, bare_type(text, parameter));
    bool is_deduced = text.kind(at + 1) == '<' && is_template_parameter(entry, text.word(at + 2)) &&
                      (text.kind(at + 3) == ',' || text.kind(at + 3) == '>');
    bool converts = anything_converts || text.has(at, kConverts);
    if (at && (is_deduced || !converts)) classes.push_back(at);
  }
  return classes;
}

// Returns whether `keyword` is the `operator` of `template <class T> operator T()`. It reads the
// tokens directly, since not every class is parsed.
inline bool converts_to_any_type(const Text& text, Index keyword) {
  Index type = keyword + 1;
  while (text.has(type, kSpecifier)) ++type;
  if (!text.is_name(type) || text.kind(type + 1) == '<') return false;
  int depth = 0;  // a `;` in braces may be part of a constraint
  for (Index i = keyword - 1; (depth > 0 || text.kind(i) != ';') && text.kind(i) != kPadding; --i) {
    depth += (text.kind(i) == '}') - (text.kind(i) == '{');
    char next = text.kind(i + 1);
    bool is_declared = (text.word(i - 1) || text.kind(i - 1) == '>') &&
                       (next == ',' || next == '>' || next == '=');
    if (is_declared && depth <= 0 && text.word(i) == text.word(type)) return true;
  }
  return false;
}

// Returns the classes of a function template's parameters if all are `Class<...>`, or else nothing.
// Its template arguments can then only be deduced from an object of one of those classes.
inline std::vector<Index> deduced_from(const Entry& entry) {
  const Text& text = *entry.text;
  std::vector<Index> classes;
  bool must_deduce = entry.is_template && !text.contains(entry.template_parameters, '=') &&
                     !text.contains(entry.template_parameters, '.');
  for (Span parameter : text.split(entry.parameters)) {
    Index at = plain_class(entry, bare_type(text, parameter));
    must_deduce &= at && text.kind(at + 1) == '<';
    classes.push_back(at);
  }
  return must_deduce ? classes : std::vector<Index>();
}
