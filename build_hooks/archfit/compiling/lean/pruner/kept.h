// Decides which declarations to keep.
//
// A declaration is kept once the kept text contains every word that a lookup of it would need, such
// as its name and its namespaces' names. No lookup can reach the others, so dropping them changes
// the meaning of no name.
#pragma once

#include "rules.h"
#include "signatures.h"

// A compiler looks these names up implicitly: for range-based loops, structured bindings, `new`,
// `typeid` and `<=>`.
constexpr std::string_view kImplicitlyUsed =
    "std begin end get tuple_size tuple_element initializer_list type_info align_val_t nothrow_t "
    "destroying_delete_t strong_ordering weak_ordering partial_ordering less equal equivalent "
    "greater unordered";

class KeepAnalysis {
 public:
  explicit KeepAnalysis(Outline& outline)
      : outline_(outline), rules_(outline.words.size() * kUses) {}

  // Sets `is_kept` and `needs_placeholder` on every entry. The given words count as used
  // everywhere.
  void mark(const std::vector<Word>& implicitly_used) {
    for (Word word : implicitly_used)
      for (Use how : {kAnywhere, kAsAScope, kInANamespace}) use(word, how);
    for (int index : outline_.members_of(kNone)) add_rules(index);
    for (int index; (index = rules_.next()) != kNone;)
      if (!outline_.entries[index].is_kept) keep(index);
    for (Entry& entry : outline_.entries)
      entry.needs_placeholder = !entry.is_kept && may_be_found(entry);
  }

 private:
  // Says how a word is used. After `.`, for example, it cannot name something in a namespace.
  enum Use { kAnywhere, kAsAScope, kInANamespace, kWithTemplateArguments, kUses };

  void use(Word word, Use how) { rules_.establish(word * kUses + how); }
  void need(Word word, Use how = kAnywhere) { rules_.need(word * kUses + how); }

  // Finishes a rule for an entry, adding the words that any lookup of it needs, and `classes`.
  void conclude(int index, const std::vector<Index>& classes = {}) {
    const Entry& entry = outline_.entries[index];
    for (Index at : classes) need(entry.text->word(at));
    if (entry.name && entry.form != Entry::kEnum && !entry.is_special)
      need(entry.word(), entry.owner ? kAnywhere : kInANamespace);
    for (Index at : entry.owners())
      if (names_only_classes(*entry.text, at)) need(entry.text->word(at));
    for (Word name : outline_.namespaces_of(entry)) need(name, kAsAScope);
    rules_.conclude(index);
  }

  // Returns whether a lookup may find a dropped entry. That happens only to an overload that was
  // dropped because no arguments can match it.
  bool may_be_found(const Entry& entry) const {
    bool is_specialization = !entry.is_template && entry.text->is(entry.tokens.begin, "template");
    if (!entry.is_free_function() || is_specialization) return false;
    for (Word name : outline_.namespaces_of(entry))
      if (!rules_.holds(name * kUses + kAsAScope)) return false;
    return entry.is_operator || rules_.holds(entry.word() * kUses + kInANamespace);
  }

  // Keeps a class if a friend that it defines can be called without any of the class's own types.
  void add_rules_for_friends(int index) {
    const Entry& type = outline_.entries[index];
    for (int i = index + 1; i < type.members_end && !type.is_template; ++i) {
      const Entry& member = outline_.entries[i];
      if (!member.is_friend || !member.body || member.form != Entry::kFunction) continue;
      // Only unqualified names of the class and its nested classes count: an alias may stand for
      // any type, and a qualified name may be another class's.
      bool takes_own_type = false;
      for (Index at = member.parameters.begin; at < member.parameters.end; ++at)
        for (int j = index; j < type.members_end && type.text->kind(at - 1) != kScope; ++j)
          takes_own_type |= outline_.entries[j].form == Entry::kClass &&
                            outline_.entries[j].word() == type.text->word(at);
      if (takes_own_type) continue;
      if (!member.is_operator) need(member.word(), kInANamespace);
      for (Word name : outline_.namespaces_of(type)) need(name, kAsAScope);
      rules_.conclude(index);
    }
  }

  void add_rules(int index) {
    const Entry& entry = outline_.entries[index];
    if (entry.must_stay()) return rules_.conclude(index);
    if (entry.form == Entry::kEnum) {  // its own name or any enumerator keeps it
      for (Index i = entry.tokens.begin; i < entry.tokens.end; ++i) {
        if (!entry.text->is_name(i) || entry.text->kind(i - 1) == ':') continue;
        need(entry.text->word(i));
        conclude(index);
      }
      return;
    }
    if (entry.form == Entry::kClass) add_rules_for_friends(index);
    if (!entry.is_free_function()) return conclude(index, specialized_for(entry));
    if (entry.is_operator) {
      conclude(index, exact_operands(entry, false));
      rules_.need(anything_converts_);
      conclude(index, exact_operands(entry, true));
    } else {
      std::vector<Index> classes = deduced_from(entry);
      if (classes.empty()) return conclude(index);
      for (Index at : classes) conclude(index, {at});
    }
    need(entry.word(), kWithTemplateArguments);  // explicit arguments need no deduction
    conclude(index);
  }

  // Adds the rule for a member of a kept class. Only plain functions and aliases can be dropped,
  // since the other members may affect the class's layout and traits.
  void add_member_rule(int index) {
    const Entry& member = outline_.entries[index];
    bool is_plain_function = member.form == Entry::kFunction && !member.is_special &&
                             !member.is_friend && !member.may_be_virtual();
    bool goes_by_name = is_plain_function || member.form == Entry::kAlias;
    if (goes_by_name && !member.must_stay() && !outline_.is_instantiated(member))
      need(member.word());
    rules_.conclude(index);
  }

  // Keeps an entry, and records the words that it uses.
  void keep(int index) {
    Entry& entry = outline_.entries[index];
    entry.is_kept = true;
    // Code inside a namespace can use its contents without naming it, so that counts as naming it.
    for (Word name : outline_.namespaces_of(entry)) use(name, kAsAScope);
    std::vector<int> members = outline_.members_of(index);
    Span skipped = entry.is_stubbed || !members.empty() ? entry.body : Span();
    std::vector<Index> introduced = introduced_by(entry);
    const Text& text = *entry.text;
    auto next_introduced = introduced.begin();
    for (Index i = entry.tokens.begin; i < entry.tokens.end; ++i) {
      if (i == skipped.begin) {
        i = skipped.end - 1;
      } else if (next_introduced != introduced.end() && i == *next_introduced) {
        ++next_introduced;
      } else if (text.word(i)) {
        use_word(entry, i);
      }
    }
    for (int member : members) add_member_rule(member);
  }

  void use_word(const Entry& entry, Index at) {
    const Text& text = *entry.text;
    Word word = text.word(at);
    char next = text.kind(at + 1);
    if (text.has(at, kCoroutine) && !text.is(at - 1, "operator"))
      throw CannotPrune{"it has a coroutine"};  // a compiler looks up many names for one
    // Whether gcc prints a type's default arguments depends on the declarations that it has seen.
    if (text.has(at, kIdentifiesTypes) && text.tokens[at].origin == Origin::kOwn)
      throw CannotPrune{"it may identify types by their printed names: ", text.spelling(at)};
    use(word, kAnywhere);
    if (text.is(at, "operator") && converts_to_any_type(text, at))
      rules_.establish(anything_converts_);
    if (at == entry.name && entry.is_member_function() && !entry.is_friend) return;
    if (next == kScope || text.ends_a_directive(at)) use(word, kAsAScope);
    // A type can also follow `.` or `->`, as in `a.Base::name` and the return type `-> Type`.
    bool is_member = text.follows_a_dot(at) && (next == '(' || text.kind(at - 1) == '.') &&
                     next != kScope && next != '<';
    if (!is_member) use(word, kInANamespace);
    if (text.is(at, "operator")
            ? at != entry.name && !text.follows_a_dot(at) && is_operator_with_arguments(text, at)
            : next == '<')
      use(word, kWithTemplateArguments);
  }

  // Returns, in order, the tokens whose names the entry declares. They cause no lookup.
  std::vector<Index> introduced_by(const Entry& entry) const {
    const Text& text = *entry.text;
    std::vector<Index> places;
    bool is_function = entry.form == Entry::kFunction;
    if (is_function ? outline_.is_from_c_or_runtime(entry)
                    : entry.form == Entry::kVariable && entry.parent != kNone)
      places.push_back(entry.name);
    if (is_function)
      for (Span one : text.split(entry.parameters))
        if (Index name = name_of_parameter(text, one)) places.push_back(name);
    // In `first = max<A, B>`, the name after the comma is looked up.
    if (entry.form != Entry::kUnparsed && !text.contains(entry.enumerators, '<'))
      for (Index i = entry.enumerators.begin; i < entry.enumerators.end; i = text.after(i))
        if (i == entry.enumerators.begin || text.kind(i - 1) == ',') places.push_back(i);
    return places;
  }

  // Returns whether an operator has template arguments, as in `operator+<int>(a, b)`. A friend's
  // empty `<>` does not count, nor does `operator=`, which is always a member.
  static bool is_operator_with_arguments(const Text& text, Index keyword) {
    if (text.kind(keyword + 1) == '=') return false;
    for (Index i = keyword + 2; i < keyword + 5 && !text.word(i - 1) && text.kind(i) != '('; ++i)
      if (text.kind(i) == '<' && text.kind(i + 1) != '>') return true;
    return false;
  }

  Outline& outline_;
  Rules rules_;
  Fact anything_converts_ = rules_.add_fact();
};
