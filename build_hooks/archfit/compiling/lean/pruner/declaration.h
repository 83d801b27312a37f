// Describes one declaration: what it declares, and which tokens its parts span.
#pragma once

#include "text.h"

struct Declaration {
  enum Form : uint8_t {
    kUnparsed,
    kClass,  // or a scoped enum
    kEnum,   // an unscoped enum
    kFunction,
    kAlias,  // or a concept, a using-declaration, a deduction guide or an `extern template`
    kVariable,
    kDirective,  // `using namespace`
    kAssertion,
  };

  Form form = kUnparsed;
  Span tokens;
  Span owner;       // `A<T>::B::` in `A<T>::B::name`
  Index name = 0;   // for an operator, the keyword `operator`
  Span arguments;   // `int` in `name<int>`
  Span parameters;  // of a function
  Span body;        // with its braces
  Span enumerators;
  Span template_parameters;
  bool is_template = false;  // false for `template <>`
  bool is_special = false;   // a constructor, a destructor or an operator
  bool is_operator = false, is_friend = false, is_virtual = false, is_kernel = false;
  bool is_static = false, is_inline = false, is_constexpr = false, is_extern = false;
  bool is_const = false, is_on_device = false, is_explicit = false;
  bool is_new_name = false;    // an alias with a new name, unlike `using a::b`
  bool has_value = false;      // a variable's initializer, or a function's `= default`
  bool has_effect = false;     // affects the program even if nothing uses it
  bool deduces_type = false;   // the return type is deduced, so the body determines it
  bool is_gnu_inline = false;  // the body is only an inline copy of a library's function
};

// Returns the qualifiers of the declared name, such as `A` and `B` in `A<T>::B::name`.
inline std::vector<Index> owners_of(const Text& text, const Declaration& declaration) {
  std::vector<Index> owners;
  int depth = 0;
  for (Index i = declaration.owner.begin; i < declaration.owner.end; i = text.after(i))
    if ((depth += text.angle(i)) == 0 && text.is_name(i)) owners.push_back(i);
  return owners;
}
