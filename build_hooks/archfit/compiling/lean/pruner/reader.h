// Parses one declaration, if it has one of a few common forms. Any other is marked kUnparsed, and
// is always kept.
#pragma once

#include "declaration.h"

class DeclarationReader {
 public:
  // `owner` is the enclosing class, or kNoWord. `is_local` is true in an unnamed namespace.
  DeclarationReader(const Text& text, Index begin, Index limit, Word owner, bool is_local)
      : text_(text), at_(begin), limit_(limit), class_(owner), is_local_(is_local) {
    found_.tokens.begin = begin;
  }

  Declaration read() {
    Index begin = at_;
    if (!read_plain_form() || at_ > limit_) {
      found_.form = Declaration::kUnparsed;
      at_ = end_of_unparsed(begin);
    }
    found_.tokens.end = at_;
    return found_;
  }

 private:
  char kind(int ahead = 0) const { return text_.kind(at_ + ahead); }
  bool is(std::string_view word) const { return text_.is(at_, word); }
  bool accept(char kind) { return this->kind() == kind && (at_ = text_.after(at_)); }
  bool accept(std::string_view word) { return is(word) && ++at_; }
  bool finish(Declaration::Form form) {
    found_.form = form;
    return accept(';');
  }
  bool skip_rest_of(Declaration::Form form) {
    skip_to_semicolon();
    return finish(form);
  }

  // Returns where an unparsed declaration ends. In doubt it reads on, which is safe: two
  // declarations that are mistaken for one are both kept.
  Index end_of_unparsed(Index at) const {
    bool is_function = false, has_requirement = false;
    for (; at < limit_ && text_.kind(at) != ';'; at = text_.after(at)) {
      has_requirement |= text_.is(at, "requires");
      is_function |= text_.kind(at) == '(' && !text_.has(at - 1, kAttribute | kTypeOf);
      Index next = text_.after(at);
      bool starts_another = text_.kind(next) == kWord || text_.kind(next) == kCodePragma;
      if (text_.kind(at) == '{' && is_function && !has_requirement && starts_another &&
          !text_.is(next, "catch"))
        return next;
    }
    return at < limit_ ? at + 1 : limit_;
  }

  // Skips `<...>`, and stores the span between the brackets in `inside`.
  bool skip_angles(Span* inside = nullptr) {
    Index begin = at_;
    for (int depth = 0; at_ < limit_ && kind() != ';';) {
      depth += text_.angle(at_);
      at_ = text_.after(at_);
      if (depth != 0) continue;
      if (inside) *inside = {begin + 1, at_ - 1};
      return true;
    }
    return false;
  }

  void skip_to_semicolon() {
    while (at_ < limit_ && kind() != ';') at_ = text_.after(at_);
  }

  bool skip_attribute() {
    bool is_gnu = text_.has(at_, kAttribute) && kind(1) == '(';
    if (!is_gnu && !(kind() == '[' && kind(1) == '[')) return false;
    Index end = text_.after(at_ + is_gnu);
    for (Index i = at_ + is_gnu + 2; !is("alignas") && i < end; i = text_.after(i)) {
      found_.is_kernel |= text_.is(i, "global");
      found_.is_on_device |= text_.is(i, "device") || text_.is(i, "global");
      found_.is_gnu_inline |= text_.is(i, "__gnu_inline__");
      found_.has_effect |=
          text_.word(i) && !text_.has(i, kPassiveAttribute) && !text_.is(i, "global");
    }
    at_ = end;
    return true;
  }

  // Reads `A<T>::B::name<U>`, and records it as the declared name. A later name replaces it.
  bool read_name() {
    Index begin = at_;
    for (accept(kScope);; accept("template")) {
      found_.owner = {begin, at_};
      found_.is_special = accept('~');
      found_.name = at_;
      found_.arguments = {};
      if (is("operator")) return read_operator();
      if (!text_.is_name(at_++) || (kind() == '<' && !skip_angles(&found_.arguments))) return false;
      if (!accept(kScope)) return true;
    }
  }

  bool read_operator() {
    found_.is_special = found_.is_operator = true;
    ++at_;
    if (kind() == '(') at_ += 2;
    for (; at_ < limit_ && kind() != '(' && kind() != ';'; at_ = text_.after(at_)) {
      if (text_.has(at_, kTypeOf)) return false;
      found_.deduces_type |= is("auto");
    }
    return true;
  }

  bool skip_constraint() {
    Declaration before = found_;
    do {
      if (accept("requires")) {
        accept('(');
        if (!accept('{')) return false;
      } else if (!accept('(') && !read_name()) {
        return false;
      }
    } while ((kind() == '&' || kind() == '|') && kind(1) == kind() && (at_ += 2));
    found_ = before;
    return true;
  }

  bool read_plain_form() {
    while (accept(kCodePragma) || accept("__extension__")) continue;
    if (is("extern") && text_.is(at_ + 1, "template")) return read_extern_template();
    while (accept("template")) {
      if (kind() != '<' || !skip_angles(&found_.template_parameters)) return false;
      found_.is_template |= bool(found_.template_parameters);
      if (accept("requires") && !skip_constraint()) return false;
    }
    if (is("static_assert")) return skip_rest_of(Declaration::kAssertion);
    if (is("namespace") && kind(2) == '=') return read_using();
    if (is("using") || is("concept")) return read_using();
    return read_head() && read_rest();
  }

  bool read_extern_template() {
    at_ += 2;
    if (!read_head() || found_.is_operator || found_.owner) return false;
    return skip_rest_of(Declaration::kAlias);
  }

  bool read_using() {
    ++at_;
    if (accept("namespace")) return skip_rest_of(Declaration::kDirective);
    accept("typename");
    // `using Base::Base` inherits constructors, which are used without a name, so it stays
    // unparsed.
    if (!read_name() || found_.is_special || (class_ && found_.owner)) return false;
    while (skip_attribute()) continue;
    found_.is_new_name = kind() == '=';
    if (found_.is_new_name) skip_to_semicolon();
    found_.owner = {};
    return finish(Declaration::kAlias);
  }

  // Reads specifiers, types and names. The last name is the declared one.
  bool read_head() {
    while (at_ < limit_) {
      if (skip_attribute() || accept(kCodePragma)) continue;
      if (text_.has(at_, kSpecifier)) {
        read_specifier();
      } else if (text_.has(at_, kClassKey)) {
        if (types_) return false;
        is_scoped_enum_ = class_key_ && text_.is(class_key_, "enum");
        class_key_ = at_++;
      } else if (text_.has(at_, kBuiltinType | kTypeOf) || kind() == '*' || kind() == '&') {
        found_.deduces_type |= is("auto") || (kind(1) == '(' && text_.is(at_ + 2, "auto"));
        at_ = text_.has(at_, kTypeOf) ? text_.after(at_ + 1) : at_ + 1;
        found_.is_const &= text_.kind(at_ - 1) != '*' && text_.kind(at_ - 1) != '&';
        ++types_;
        ends_with_name_ = false;
      } else if (class_key_ && types_ == 1 && accept("final")) {
        break;
      } else if (text_.is_name(at_) || kind() == kScope || kind() == '~') {
        if (!read_name()) return false;
        ++types_;
        ends_with_name_ = true;
      } else {
        break;
      }
    }
    return ends_with_name_;
  }

  void read_specifier() {
    found_.is_inline |= is("inline") || is("__inline") || is("__inline__");
    found_.is_constexpr |= is("constexpr") || is("consteval");
    found_.is_static |= is("static");
    found_.is_extern |= is("extern");
    found_.is_const |= is("const");
    found_.is_friend |= is("friend");
    found_.is_explicit |= is("explicit") && kind(1) != '(';
    found_.is_virtual |= is("virtual");
    is_typedef_ |= is("typedef");
    bool takes_more = (is("explicit") && kind(1) == '(') || (is("extern") && kind(1) == kLiteral);
    at_ = takes_more ? text_.after(at_ + 1) : at_ + 1;
  }

  bool read_rest() {
    bool has_type = types_ > 1;
    if ((found_.is_new_name = is_typedef_)) return has_type && finish(Declaration::kAlias);
    if (class_key_ && !has_type) return read_class();
    if (kind() == '(') return read_function(has_type);
    return has_type && !found_.is_special && read_variable();
  }

  bool read_class() {
    if (found_.is_friend) return false;
    bool is_plain_enum = text_.is(class_key_, "enum");
    if (accept(':')) {
      while (at_ < limit_ && kind() != '{' && kind() != ';')
        if (kind() != '<')
          at_ = text_.after(at_);
        else if (!skip_angles())
          return false;
    }
    if (kind() == '{' && (is_scoped_enum_ || is_plain_enum))
      found_.enumerators = {at_ + 1, text_.after(at_) - 1};
    else if (kind() == '{')
      found_.body = {at_, text_.after(at_)};
    accept('{');
    while (skip_attribute()) continue;
    return finish(is_plain_enum ? Declaration::kEnum : Declaration::kClass);
  }

  bool read_function(bool has_type) {
    Span parameters = found_.parameters = {at_ + 1, text_.after(at_) - 1};
    Word name = text_.word(found_.name);
    bool has_owner = !owners_of(text_, found_).empty();
    found_.is_special |=
        !has_type && name == (has_owner ? text_.word(owners_of(text_, found_).back()) : class_);
    if (kind(1) == '*' || kind(1) == '&') return false;  // as in `Type (*variable)`
    accept('(');
    if (!has_type && !class_ && accept(kArrow))
      return skip_rest_of(Declaration::kAlias);  // a deduction guide
    // With no type before it, the name may be the type, as in `Type (variable);`.
    if (!has_type && !found_.is_special) return false;
    Index after_parameters = at_;
    if (!skip_qualifiers() || (accept(':') && !skip_member_initializers())) return false;
    found_.form = Declaration::kFunction;
    bool is_inline = found_.is_inline || found_.is_constexpr || found_.is_template || class_;
    bool is_exported = !is_inline && !found_.is_static && !is_local_;
    if (kind() == '{') {
      found_.body = {at_, text_.after(at_)};
      found_.has_effect |= is_exported || (found_.is_kernel && !found_.is_template);
      accept('{');
      accept(';');
      return true;
    }
    if (accept('=')) {
      found_.has_value = true;
      found_.has_effect |= is_exported && !is("delete");
      ++at_;
    } else if (at_ == after_parameters && !class_ && !found_.is_special &&
               !are_parameters(parameters)) {
      at_ = parameters.begin - 1;
      return read_variable();
    }
    return accept(';');
  }

  // Skips what stands between a function's parameters and its body.
  bool skip_qualifiers() {
    for (bool in_type = false; at_ < limit_;) {
      if (skip_attribute()) continue;
      found_.is_virtual |= is("override") || is("final");
      if (accept("requires")) {
        if (!skip_constraint()) return false;
      } else if (accept("noexcept") || accept("throw")) {
        accept('(');
      } else if (accept(kArrow)) {
        in_type = true;
        found_.deduces_type = false;
      } else if (in_type && kind() == '(') {
        accept('(');
      } else if (in_type && kind() == '<') {
        if (!skip_angles()) return false;
      } else if (in_type && (kind() == kWord || kind() == kScope || kind() == '*')) {
        if (is("try")) return false;
        bool is_type_of = text_.has(at_, kTypeOf);
        found_.deduces_type |= is("auto") || (is_type_of && text_.is(at_ + 2, "auto"));
        at_ = is_type_of ? text_.after(at_ + 1) : at_ + 1;
      } else if (!(accept("const") || accept("volatile") || accept('&') || accept("override") ||
                   accept("final"))) {
        return true;
      }
    }
    return false;
  }

  bool skip_member_initializers() {
    Declaration before = found_;
    do {
      if (!read_name() || !(accept('(') || accept('{'))) return false;
      while (accept('.')) continue;
    } while (accept(','));
    found_ = before;
    return kind() == '{';
  }

  bool names_a_type(Index at) const {
    return text_.has(at, kNamesAClass | kNamesAnAlias) && !text_.has(at, kNamesAValue);
  }

  // Returns true for `Type name(parameters);`, and false if it may be `Type name(values);`.
  bool are_parameters(Span inside) const {
    if (!inside || text_.is(found_.owner.begin - 1, "void")) return true;
    // A variable that a header defines must have internal linkage, or be inline or a template.
    bool may_be_variable = found_.is_static || found_.is_inline || found_.is_const || is_local_ ||
                           found_.is_constexpr || (found_.is_template && found_.owner);
    if (!may_be_variable) return text_.kind(inside.begin) != kLiteral;
    // No expression starts with `const`, or ends with a type, `*`, `&` or two names.
    int depth = 0;
    // This is true if the latest outermost `<` follows a type, and so is not a comparison.
    bool opens_template = false;
    for (Index i = inside.begin; i < inside.end; i = text_.after(i)) {
      if (depth == 0 && text_.kind(i) == '<') opens_template = names_a_type(i - 1);
      depth += text_.angle(i);
      if (text_.has(i, kOtherKeyword) || text_.kind(i) == kLiteral) return false;
      if (depth != 0) continue;
      if (text_.is(i, "const")) return true;
      if (names_a_type(i) && (text_.kind(i + 1) == '*' || text_.kind(i + 1) == '&')) return true;
      if (i + 1 < inside.end && text_.kind(i + 1) != ',' && text_.kind(i + 1) != '=') continue;
      if (text_.kind(i) == '*' || text_.kind(i) == '&' || text_.has(i, kBuiltinType)) return true;
      bool follows_a_type = text_.word(i - 1) || (text_.kind(i - 1) == '>' && opens_template);
      if (text_.is_name(i) ? follows_a_type : text_.kind(i) == '>' && opens_template) return true;
    }
    return false;
  }

  bool read_variable() {
    while (skip_attribute() || accept('[')) continue;
    Index value = at_;
    found_.has_value = kind() != ';';
    for (int depth = 0; at_ < limit_ && kind() != ';'; at_ = text_.after(at_)) {
      depth += text_.angle(at_);
      // After a comma outside of templates, another variable may follow.
      if (kind() == ',' && (depth <= 0 || kind(2) == '=')) return false;
    }
    // A static C struct or array with a call-free initializer is private to its file and runs no
    // code, so it can be dropped.
    bool is_c_table = found_.is_static && types_ == 2 && text_.has(found_.name - 1, kNamesACType) &&
                      text_.kind(value + 1) == '{' && calls_nothing({value, at_});
    bool is_passive = found_.is_constexpr || is_c_table || (found_.is_extern && !found_.has_value);
    found_.has_effect |= !is_passive || found_.is_on_device;
    return finish(Declaration::kVariable);
  }

  bool calls_nothing(Span value) const {
    bool is_in_cast = false;
    for (Index i = value.begin; i < value.end; ++i) {
      char kind = text_.kind(i), before = text_.kind(i - 1);
      bool applies = (kind == '(' || kind == '{') &&
                     (before == kWord || before == '>' || before == ']' || before == '}');
      if ((applies && !is_in_cast) || text_.is(i, "new")) return false;
      if (kind == '(' && before == ')' && !text_.is_name(i + 1)) return false;
      is_in_cast = text_.has(i, kCast) || text_.is(i, "sizeof") || (is_in_cast && kind != '(');
    }
    return true;
  }

  const Text& text_;
  Index at_, limit_;
  Word class_;
  bool is_local_;
  Declaration found_;
  int types_ = 0;  // the number of names, types, `*` and `&` that `read_head` has read
  Index class_key_ = 0;
  bool ends_with_name_ = false, is_scoped_enum_ = false, is_typedef_ = false;
};
