// Guesses which of torch's functions are live (may run), and marks the others' bodies for
// replacement with a stub.
//
// A wrong guess cannot change the program: a stub that reaches the object fails to assemble.
#pragma once

#include "uses.h"

// Library code is not scanned for calls, so assume that it calls torch's functions of these names.
constexpr std::string_view kCalledByLibraries =
    "operator begin end rbegin rend size data get swap what abs";

class LivenessAnalysis {
 public:
  explicit LivenessAnalysis(Outline& outline)
      : outline_(outline),
        scopes_(outline),
        entries_(outline.entries),
        rules_(outline.words.size() * kWordUses),
        symbols_(outline, scopes_, rules_),
        uses_(outline, scopes_, symbols_, rules_),
        is_live_(entries_.size()),
        functions_(outline.words.size()) {}

  void mark_stubs(const std::vector<Word>& called_by_libraries) {
    for (const Entry& entry : entries_)
      if (entry.form == Entry::kFunction && entry.origin == Origin::kTorch) note_overload(entry);
    // Rules are slow to build and most of torch's functions are never mentioned, so a free function
    // gets its rules only at its first mention.
    std::vector<char> lacks_rules(entries_.size());
    for (int index : outline_.members_of(kNone)) {
      const Entry& entry = entries_[index];
      lacks_rules[index] = entry.is_free_function() && !entry.is_special && !entry.must_stay();
      lacks_rules[index] ? live_if(index, {fact_that(entry.word(), kMentioned)}) : add_rules(index);
    }
    for (Word word : called_by_libraries)
      for (WordUse use :
           {kMentioned, kCalled, kWithAnyArguments, kWithNoArguments, kWithOneOrMoreArguments})
        rules_.establish(fact_that(word, use));
    for (int index; (index = rules_.next()) != kNone;) {
      if (lacks_rules[index])
        add_rules(index);
      else if (!is_live_[index])
        make_live(index);
      lacks_rules[index] = false;
    }
    for (size_t i = 0; i < entries_.size(); ++i)
      entries_[i].is_stubbed = !is_live_[i] && may_be_stubbed(entries_[i]);
  }

 private:
  using Facts = std::vector<Fact>;

  // Describes all of torch's functions that share a name.
  struct Functions {
    int length = kNone;  // the parameter list's length in tokens
    bool is_overloaded = false;
    Facts live_in_a_class;  // by the number of parameters
  };

  // A wrong stub must cause an assembler error. So no constant, type or library's copy may depend
  // on the body, and the body must not be device code, which the host's assembler never sees.
  bool may_be_stubbed(const Entry& entry) const {
    return entry.form == Entry::kFunction && entry.body && entry.origin == Origin::kTorch &&
           !(entry.is_constexpr || entry.deduces_type || entry.is_on_device || entry.has_effect ||
             entry.is_extern || entry.is_gnu_inline || outline_.is_instantiated(entry));
  }

  void note_overload(const Entry& entry) {
    Functions& functions = functions_[entry.word()];
    int length = entry.parameters.end - entry.parameters.begin;
    functions.is_overloaded |= functions.length != kNone && functions.length != length;
    functions.length = length;
  }

  // Returns the fact that a member function with this name and parameter count is live. It connects
  // a declaration in a class to its definition outside.
  Fact live_in_a_class(const Entry& entry) {
    Facts& facts = functions_[entry.word()].live_in_a_class;
    size_t count = entry.text->split(entry.parameters).size();
    while (facts.size() <= count) facts.push_back(rules_.add_fact());
    return facts[count];
  }

  // Adds conditions to the current rule: live code must name the class of each parameter that
  // allows no implicit conversion, and the classes that a specialization is for.
  void need_arguments(const Entry& entry) {
    const Text& text = *entry.text;
    std::vector<Word> around = scopes_.around(entry);
    for (Index i = entry.arguments.begin; i < entry.arguments.end; ++i) {
      std::vector<Symbol> found = symbols_.look_up(entry, i, around);
      if (found.size() == 1 && found[0].is_class) rules_.need(found[0].named);
    }
    for (Span parameter : entry.required_parameters()) {
      Span type = bare_type(text, parameter);
      Index at = type.begin + (text.kind(type.begin) == kScope);
      while (text.kind(at + 1) == kScope) at += 2;
      bool is_plain =
          text.kind(at + 1) == '<' ? text.kind(type.end - 1) == '>' : at + 1 == type.end;
      if (!is_plain || is_template_parameter(entry, text.word(at))) continue;
      std::vector<Symbol> found = symbols_.look_up(entry, at, around);
      bool is_mutable = !text.is(parameter.begin, "const") && text.kind(type.end) == '&' &&
                        text.kind(type.end + 1) != '&';
      if (found.size() == 1 && found[0].is_class && (is_mutable || !found[0].is_convertible))
        rules_.need(found[0].named);
    }
  }

  void live_if(int index, const Facts& needs) {
    for (Fact fact : needs) rules_.need(fact);
    rules_.conclude(index);
  }

  // Works like `live_if`, but a function also needs the classes of its parameters.
  void callable_if(int index, const Facts& needs) {
    if (entries_[index].form == Entry::kFunction) need_arguments(entries_[index]);
    live_if(index, needs);
  }

  // Works like `callable_if`, but also needs one of torch's classes in `types`, if there are any.
  void callable_with_any(int index, Span types, const Facts& needs) {
    Facts classes = symbols_.classes_in(entries_[index], types);
    if (classes.empty()) callable_if(index, needs);
    for (Fact fact : classes) {
      rules_.need(fact);
      callable_if(index, needs);
    }
  }

  static Span required_types(const Entry& entry) {
    std::vector<Span> required = entry.required_parameters();
    return required.empty() ? Span() : Span{required[0].begin, required.back().end};
  }

  // Works like `callable_if`, but an overload also needs one of its parameters' classes to be
  // named, unless the package's own code mentions the function.
  void callable_by_name(int index, const Facts& needs) {
    const Entry& entry = entries_[index];
    if (entry.form == Entry::kFunction && !entry.is_special &&
        functions_[entry.word()].is_overloaded) {
      callable_with_any(index, required_types(entry), needs);
      rules_.need(fact_that(entry.word(), kMentionedByPackage));
    }
    callable_if(index, needs);
  }

  void add_rules(int index) {
    const Entry& entry = entries_[index];
    const Text& text = *entry.text;
    if (entry.origin == Origin::kLibrary || outline_.is_from_c_or_runtime(entry)) return;
    if (entry.form == Entry::kUnparsed && entry.origin == Origin::kTorch) {
      if (text.is(entry.tokens.begin, "using") || text.is(entry.tokens.begin, "extern")) return;
      if (entry.is_template) return live_if(index, {fact_that(entry.word(), kMentioned)});
    }
    if (entry.must_stay()) return live_if(index, {});
    if (!entry.name || entry.form == Entry::kEnum) return;
    if (entry.form == Entry::kFunction) return add_function_rules(index);
    Symbol symbol = symbols_.of(entry);
    if (entry.form != Entry::kClass || !entry.arguments) return live_if(index, {symbol.named});
    // This specialization may be of a library's template, whose uses are not scanned.
    Span first = entry.text->split(entry.arguments)[0];  // later ones are often SFINAE conditions
    callable_with_any(index, first, symbol.is_class ? Facts{symbol.named} : Facts());
  }

  void add_function_rules(int index) {
    const Entry& entry = entries_[index];
    const Text& text = *entry.text;
    if (std::vector<Index> owners = entry.owners(); !owners.empty())
      if (text.has(owners.back(), kNamesAClass) || !text.has(owners.back(), kNamesANamespace))
        return add_outside_member_rules(index, owners.back());
    if (entry.is_operator && text.kind(entry.name + 1) == kLiteral)  // a user-defined literal
      return live_if(index, {fact_that(text.word(entry.name + 2), kCalled)});
    if (!entry.is_special) callable_by_name(index, {symbols_.of(entry).named});
    if (entry.is_operator || !symbols_.classes_in(entry, entry.parameters).empty())
      callable_with_any(index, entry.parameters, {fact_that(entry.word(), kCalled)});
  }

  void add_outside_member_rules(int index, Index owner) {
    const Entry& entry = entries_[index];
    bool is_known = false, is_nested = entry.text->kind(owner - 1) == kScope;
    for (const Symbol& type : symbols_.look_up(entry, owner, scopes_.around(entry))) {
      if (!type.is_class || (type.is_member && !is_nested)) continue;
      is_known = true;
      if (entry.is_constructor())
        add_constructor_rules(index, type);
      else if (entry.is_special)
        callable_if(index, {type.named});
      else
        callable_by_name(index, {type.named, live_in_a_class(entry)});
      if (entry.may_be_virtual()) live_if(index, {type.constructed});
    }
    if (!is_known) live_if(index, {});
  }

  void add_constructor_rules(int index, const Symbol& type) {
    const Entry& entry = entries_[index];
    callable_with_any(index, required_types(entry),
                      {may_copy(entry) ? type.named : type.constructed});
  }

  // Adds the rules for a member of a class that has become live.
  void add_member_rules(int index) {
    const Entry &member = entries_[index], &owner = entries_[member.parent];
    if (member.form == Entry::kAlias || member.form == Entry::kClass)
      return live_if(index, {symbols_.of(member).named});
    if (member.form != Entry::kFunction) {
      bool is_data = member.form == Entry::kVariable || member.form == Entry::kUnparsed;
      return is_data && !member.is_friend ? live_if(index, {}) : void();
    }
    Symbol type = symbols_.of(owner);
    Facts constructed = owner.arguments ? Facts() : Facts{type.constructed};
    if (member.is_constructor() && !owner.arguments) return add_constructor_rules(index, type);
    bool is_call_operator = member.is_operator && member.text->kind(member.name + 1) == '(';
    if (member.is_special) return callable_if(index, is_call_operator ? constructed : Facts());
    callable_by_name(index, {fact_that(member.word(), call_of(member))});
    // A vtable refers to all of a class's virtual functions. Unless a library defines the vtable,
    // even a call of the destructor may emit it.
    if (member.may_be_virtual() && (member.body || member.becomes_inline))
      live_if(index, has_vtable_elsewhere(member.parent) ? constructed : Facts());
  }

  // Returns the kind of use that may call this member function.
  static WordUse call_of(const Entry& member) {
    if (member.is_friend) return kCalled;
    if (member.is_static) return kMentionedAsAMember;  // it may be passed as a pointer
    size_t least = member.required_parameters().size();
    if (least > 0) return least > 1 ? kWithTwoOrMoreArguments : kWithOneOrMoreArguments;
    return member.parameters ? kWithAnyArguments : kWithNoArguments;
  }

  bool has_vtable_elsewhere(int index) const {
    for (int i : outline_.members_of(index)) {
      const Entry& member = entries_[i];
      if (member.is_virtual && !member.body && !member.has_value && !member.becomes_inline)
        return true;
    }
    return false;
  }

  void make_live(int index) {
    const Entry& entry = entries_[index];
    is_live_[index] = true;
    if (entry.form == Entry::kClass && !entry.body) return;
    if (entry.is_member_function()) rules_.establish(live_in_a_class(entry));
    std::vector<int> members = outline_.members_of(index);
    Span rest{entry.tokens.begin, members.empty() ? entry.tokens.end : entry.body.begin};
    // Many virtual functions are live only for the vtable, so skip their unused reference
    // parameters.
    if (entry.is_virtual && entry.body)
      for (Span parameter : entry.text->split(entry.parameters)) {
        if (!is_ignored_reference(entry, parameter)) continue;
        uses_.read(entry, {rest.begin, parameter.begin});
        rest.begin = parameter.end;
      }
    uses_.read(entry, rest);
    for (int member : members) add_member_rules(member);
  }

  static bool is_ignored_reference(const Entry& entry, Span parameter) {
    const Text& text = *entry.text;
    Index last = parameter.end - 1;
    return text.kind(last) == '&' ||
           (text.kind(last - 1) == '&' && !text.mentions(entry.body, text.word(last)));
  }

  const Outline& outline_;
  Scopes scopes_;
  std::vector<Entry>& entries_;
  Rules rules_;
  Symbols symbols_;
  Uses uses_;
  std::vector<char> is_live_;         // by entry
  std::vector<Functions> functions_;  // by word
};
