// Works out which namespaces a name lookup searches.
//
// A namespace is identified by its innermost name alone, and kNoWord is the global namespace.
#pragma once

#include "outline.h"

class Scopes {
 public:
  explicit Scopes(const Outline& outline) : outline_(outline) {
    for (int index : outline.members_of(kNone)) add_directives(outline.entries[index]);
    for (const Namespace& space : outline.namespaces) {
      std::vector<Word> around;
      if (space.parent != kNone) around = around_[space.parent];
      around.push_back(space.name);
      around_.push_back(with_directives(around));
    }
  }

  // Returns the namespace that an entry belongs to, which a qualifier on its name may give.
  Word namespace_of(const Entry& entry) const {
    Word namespace_name = namespace_of(entry.space);
    for (Index at : entry.owners())
      if (entry.text->has(at, kNamesANamespace)) namespace_name = entry.text->word(at);
    return namespace_name;
  }

  // Returns the namespaces that unqualified names in `part` of an entry are looked up in.
  std::vector<Word> around(const Entry& entry, Span part = {}) const {
    const Text& text = *entry.text;
    std::vector<Word> spaces = around_[entry.space];
    size_t known = spaces.size();
    for (const Entry* outer = &entry;; outer = &outline_.entries[outer->parent]) {
      for (Index at : outer->owners())
        if (text.has(at, kNamesANamespace)) spaces.push_back(text.word(at));
      if (outer->parent == kNone) break;
    }
    for (Index i = part.begin; i < part.end; ++i)
      if (text.ends_a_directive(i)) spaces.push_back(text.word(i));
    return spaces.size() == known ? spaces : with_directives(spaces);
  }

  // Returns the namespaces that token `at` is looked up in: `around`, unless it is qualified.
  std::vector<Word> of_word(const Text& text, Index at, const std::vector<Word>& around) const {
    Index sign = text.before_name(at);
    if (text.kind(sign) != kScope) return around;
    return with_directives(
        {text.has(sign - 1, kNamesANamespace | kNamesAClass) ? text.word(sign - 1) : kNoWord});
  }

 private:
  // A using-directive or a namespace alias: a lookup in `from` also searches `to`.
  struct Directive {
    Word from, to;
  };

  Word namespace_of(int space) const {
    while (space != kNone && !outline_.namespaces[space].name)
      space = outline_.namespaces[space].parent;
    return space == kNone ? kNoWord : outline_.namespaces[space].name;
  }

  std::vector<Word> with_directives(std::vector<Word> spaces) const {
    for (size_t i = 0; i < spaces.size(); ++i)
      for (Directive directive : directives_)
        if (directive.from == spaces[i] && !is_among(spaces, directive.to))
          spaces.push_back(directive.to);
    return spaces;
  }

  // Records an entry's directives. `around` handles a `using namespace` inside a function.
  void add_directives(const Entry& entry) {
    const Text& text = *entry.text;
    for (Index last = entry.tokens.begin; last < entry.tokens.end; ++last) {
      if (!text.word(last) || !text.ends_a_directive(last)) continue;
      Index first = last;
      while (!text.is(first - 1, "namespace")) --first;
      if (text.kind(first + 1) == '=') {
        outline_.words.add(text.word(first), kNamesANamespace);
        directives_.push_back({text.word(first), text.word(last)});
      } else if (entry.form == Entry::kDirective || entry.form == Entry::kUnparsed) {
        directives_.push_back({namespace_of(entry.space), text.word(last)});
      }
    }
  }

  const Outline& outline_;
  std::vector<Directive> directives_;
  std::vector<std::vector<Word>> around_;  // by namespace: the namespaces visible from it
};
