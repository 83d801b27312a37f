// Scans live code (code that may run), and records facts about which functions it may call.
#pragma once

#include "symbols.h"

enum WordUse {
  kMentioned,
  kCalled,              // unqualified, so argument-dependent lookup may reach any namespace
  kMentionedByPackage,  // mentioned in the package's own code
  kMentionedAsAMember,
  // These say that the word is called as a member function, and with how many arguments.
  kWithAnyArguments,
  kWithNoArguments,
  kWithOneOrMoreArguments,
  kWithTwoOrMoreArguments,
  kWordUses,
};

constexpr Fact fact_that(Word word, WordUse use) { return word * kWordUses + use; }

class Uses {
 public:
  Uses(const Outline& outline, const Scopes& scopes, const Symbols& symbols, Rules& rules)
      : scopes_(scopes), symbols_(symbols), rules_(rules), variable_of_(outline.words.size()) {}

  void read(const Entry& entry, Span span) {
    std::vector<Word> around = scopes_.around(entry, span);
    for (Index i = span.begin; i < span.end; ++i)
      if (entry.text->is_name(i) && !is_own_name(entry, i)) read_word(entry, i, around);
  }

 private:
  void note(Word word, WordUse use) { rules_.establish(fact_that(word, use)); }

  static bool is_own_name(const Entry& entry, Index at) {
    if (entry.form == Entry::kUnparsed || (entry.form == Entry::kAlias && !entry.is_new_name))
      return false;
    if (entry.form == Entry::kClass && entry.text->word(at) == entry.word()) return true;
    return at >= entry.owner.begin && at <= entry.name;
  }

  void read_word(const Entry& entry, Index at, const std::vector<Word>& around) {
    const Text& text = *entry.text;
    Word word = text.word(at);
    char sign = text.kind(text.before_name(at)), next = text.kind(at + 1);
    bool is_own = entry.origin == Origin::kOwn;
    bool has_no_arguments = next == '(' && text.kind(at + 2) == ')';
    note(word, kMentioned);
    if (is_own) note(word, kMentionedByPackage);
    if (text.follows_a_dot(at)) {
      read_member(text, at);
      bool may_be_a_result_type = sign == kArrow && next != '(';
      if (!may_be_a_result_type) return;
    }
    if (sign != kScope) {
      if (!is_own && is_being_declared(entry, at)) variable_of_[word] = &entry;
      if (variable_of_[word] == &entry && next != '(') return;
      bool is_suffix = sign == kLiteral;
      if (is_suffix || next == '<' || (next == '(' && !has_no_arguments)) note(word, kCalled);
    }
    if (Symbols::may_be_a_member(entry, at)) read_member(text, at);
    for (const Symbol& symbol : symbols_.look_up(entry, at, around)) {
      bool may_be_a_type = symbol.is_class || symbol.is_member || symbol.alias != kNone;
      if ((next == kScope && !may_be_a_type) || (has_no_arguments && symbol.needs_arguments))
        continue;
      rules_.establish(symbol.named);
      if (!is_only_referred_to(text, at)) rules_.establish(symbol.constructed);
    }
  }

  void read_member(const Text& text, Index at) {
    Word word = text.word(at);
    note(word, kMentionedAsAMember);
    Index open = at + 1;
    for (int depth = text.angle(open); depth > 0; depth += text.angle(open)) {
      if (text.kind(open) == ';' || text.kind(open) == kPadding) return;
      open = text.after(open);
    }
    open += open != at + 1;
    bool is_call = text.kind(open) == '(';
    if (!is_call && text.kind(at - 1) != kScope) return;
    int count = 0;
    bool is_unknown = !is_call;  // its address may be taken
    for (Index i = open + 1; is_call && i + 1 < text.after(open); i = text.after(i)) {
      count += count == 0 || text.kind(i) == ',';
      is_unknown |= text.kind(i) == '.' && text.kind(i + 1) == '.';
    }
    note(word, kWithAnyArguments);
    if (is_unknown || count == 0) note(word, kWithNoArguments);
    if (is_unknown || count > 0) note(word, kWithOneOrMoreArguments);
    if (is_unknown || count > 1) note(word, kWithTwoOrMoreArguments);
  }

  // Returns whether token `at` declares a variable or a template parameter, as in `Type name;`.
  static bool is_being_declared(const Entry& entry, Index at) {
    const Text& text = *entry.text;
    char next = text.kind(at + 1);
    if (next == kScope || next == '<' || next == '(' || next == kWord) return false;
    if (text.is(at - 1, "class") || text.is(at - 1, "typename")) return true;
    Index type = at - 1;
    while (text.kind(type) == '&' || text.kind(type) == '*') --type;
    if (text.is_name(type) && (type + 1 == at || at < entry.parameters.end)) return true;
    return text.has(type, kBuiltinType | kNamesAClass | kNamesAnAlias) ||
           (text.kind(type) == '>' && type + 1 == at);
  }

  // Returns whether a type is named without making an object, as in `Type*`, `Type&`,
  // `shared_ptr<Type>` and `is_same<Type, T>`.
  static bool is_only_referred_to(const Text& text, Index at) {
    if (text.kind(at + 1) == '*' || text.kind(at + 1) == '&') return true;
    while (text.kind(at - 1) == kScope) at -= 1 + text.is_name(at - 2);
    at -= text.is(at - 1, "const");
    std::string_view holder = text.spelling(at - 2);
    return text.kind(at - 1) == '<' && holder.size() > 4 &&
           (holder.substr(holder.size() - 4) == "_ptr" || starts_with(holder, "is_"));
  }

  const Scopes& scopes_;
  const Symbols& symbols_;
  Rules& rules_;
  std::vector<const Entry*> variable_of_;  // by word: the latest entry that declares that variable
};
