// Guesses which of torch's declarations a name refers to, from the namespaces visible at its use.
#pragma once

#include "rules.h"
#include "scopes.h"
#include "signatures.h"

// Stands for all of torch's declarations of one name in the namespaces called `namespace_name`, or
// with `is_member`, in any class.
struct Symbol {
  Word namespace_name;
  bool is_member;
  Fact named;        // live code mentions it
  Fact constructed;  // live code mentions it other than for a pointer or a reference
  bool is_class = false;
  bool is_convertible = false;  // other types, or a braced list, may convert to it
  bool needs_arguments = true;  // it names only functions that require arguments
  int alias = kNone;            // the index of its entry, if it is an alias
};

// Returns whether a constructor may be a copy or move constructor.
inline bool may_copy(const Entry& constructor) {
  return constructor.text->mentions(constructor.parameters, constructor.word());
}

class Symbols {
 public:
  Symbols(const Outline& outline, const Scopes& scopes, Rules& rules)
      : outline_(outline), scopes_(scopes), rules_(rules), by_word_(outline.words.size()) {
    for (int index = 0; index < int(outline.entries.size()); ++index) add(index);
  }

  // Returns the symbol that an entry declares, and creates it if it is new.
  Symbol& of(const Entry& entry) {
    Word namespace_name = scopes_.namespace_of(entry);
    bool is_member = entry.parent != kNone;
    for (Index at : entry.owners()) is_member |= !entry.text->has(at, kNamesANamespace);
    std::vector<Symbol>& symbols = by_word_[entry.word()];
    for (Symbol& symbol : symbols)
      if (symbol.is_member == is_member && (is_member || symbol.namespace_name == namespace_name))
        return symbol;
    symbols.push_back({namespace_name, is_member, rules_.add_fact(), rules_.add_fact()});
    return symbols.back();
  }

  // Returns the symbols that token `at` may refer to. `around` lists the visible namespaces.
  std::vector<Symbol> look_up(const Entry& entry, Index at, const std::vector<Word>& around) const {
    const Text& text = *entry.text;
    std::vector<Symbol> found;
    if (by_word_[text.word(at)].empty()) return found;
    std::vector<Word> spaces = scopes_.of_word(text, at, around);
    for (const Symbol& symbol : by_word_[text.word(at)])
      if (symbol.is_member ? may_be_a_member(entry, at) : is_among(spaces, symbol.namespace_name))
        found.push_back(symbol);
    return found;
  }

  static bool may_be_a_member(const Entry& entry, Index at) {
    const Text& text = *entry.text;
    if (Index sign = text.before_name(at); text.kind(sign) == kScope)
      return !text.has(sign - 1, kNamesANamespace) || text.has(sign - 1, kNamesAClass);
    return entry.parent != kNone || entry.owner || entry.must_stay();
  }

  // Returns the `named` fact of each of torch's classes in `types`, following aliases.
  std::vector<Fact> classes_in(const Entry& entry, Span types, int aliases_left = 3) const {
    std::vector<Fact> facts;
    std::vector<Word> around = scopes_.around(entry);
    for (Index i = types.begin; i < types.end; ++i) {
      for (const Symbol& symbol : look_up(entry, i, around)) {
        if (symbol.is_class) facts.push_back(symbol.named);
        if (symbol.alias == kNone || !aliases_left) continue;
        const Entry& alias = outline_.entries[symbol.alias];
        if (&alias == &entry) continue;
        for (Fact fact : classes_in(alias, alias.tokens, aliases_left - 1)) facts.push_back(fact);
      }
    }
    return facts;
  }

 private:
  void add(int index) {
    const Entry& entry = outline_.entries[index];
    if (entry.origin != Origin::kTorch || !entry.name || entry.is_special) return;
    if (entry.form == Entry::kUnparsed || entry.is_member_function()) return;
    Symbol& symbol = of(entry);
    bool is_function = entry.form == Entry::kFunction, is_class = entry.form == Entry::kClass;
    symbol.needs_arguments &= is_function && !entry.required_parameters().empty();
    symbol.is_class |= is_class && !entry.arguments;
    symbol.is_convertible |= is_class && entry.body && is_convertible(index);
    if (entry.form == Entry::kAlias && entry.parent == kNone) symbol.alias = index;
  }

  bool is_convertible(int index) const {
    bool has_constructor = false, converts = false;
    for (int i : outline_.members_of(index)) {
      const Entry& member = outline_.entries[i];
      if (member.is_virtual) return false;
      if (!member.is_constructor()) continue;
      has_constructor = true;
      converts |=
          !member.is_explicit && !may_copy(member) && member.required_parameters().size() < 3;
    }
    return converts || !has_constructor;
  }

  const Outline& outline_;
  const Scopes& scopes_;
  Rules& rules_;
  std::vector<std::vector<Symbol>> by_word_;
};
