// Builds the outline: a flat list of the texts' declarations, with each class followed by its
// members.
#pragma once

#include "reader.h"

struct Namespace {
  std::string_view spelling;  // its name, or the linkage of an `extern "C"` block
  Word name;                  // kNoWord if its contents can be found without naming it
  int parent;
  bool is_local, has_c_linkage;
};

// A declaration in the outline, with its place and what the later passes decide about it.
struct Entry : Declaration {
  Text* text;
  Origin origin;
  int space;            // the index of its namespace
  int parent;           // the index of its class, or kNone
  int members_end = 0;  // the entries between this one and that index are nested in it
  bool is_kept = false, is_stubbed = false, becomes_inline = false;
  bool needs_placeholder = false;  // it is not kept, but a lookup may find it

  Word word() const { return text->word(name); }
  bool must_stay() const { return form == kUnparsed || origin < Origin::kLibrary || has_effect; }
  bool is_free_function() const { return form == kFunction && parent == kNone && !owner; }
  bool is_member_function() const { return form == kFunction && parent != kNone; }
  bool is_constructor() const {
    return form == kFunction && is_special && !is_operator && text->kind(name - 1) != '~';
  }
  // This goes by the name, because an override need not be marked `virtual` or `override`.
  bool may_be_virtual() const {
    return form == kFunction && !is_constructor() && text->has(name, kNamesAVirtual);
  }
  std::vector<Index> owners() const { return owners_of(*text, *this); }

  // Returns the parameters before the first default argument or `...`.
  std::vector<Span> required_parameters() const {
    std::vector<Span> required;
    for (Span one : text->split(parameters)) {
      if (text->contains(one, '=') || text->contains(one, '.')) break;
      if (one.begin + 1 < one.end || !text->is(one.begin, "void")) required.push_back(one);
    }
    return required;
  }
};

// A block that reopens a namespace and holds the entries from `first` to `end`. It is dropped if
// they all are.
struct Reopening {
  Text* text;
  Span tokens;
  int first, end;
};

class Outline {
 public:
  explicit Outline(Words& words) : words(words) {}

  // Parses a text. `note` gets each entry's index as soon as it is parsed, because parsing later
  // entries depends on what it records.
  void add(Text& text, void note(Outline&, int)) {
    text_ = &text;
    note_ = note;
    first_namespace_ = namespaces.size();
    read_namespace(text.all(), 0);
  }

  // Returns a class's direct members, or for kNone the entries that are in no class.
  std::vector<int> members_of(int index) const {
    std::vector<int> members;
    int end = index == kNone ? entries.size() : entries[index].members_end;
    for (int i = index + 1; i < end; i = entries[i].members_end) members.push_back(i);
    return members;
  }

  // Returns the names of the entry's enclosing namespaces, the innermost first.
  std::vector<Word> namespaces_of(const Entry& entry) const {
    std::vector<Word> names;
    for (int space = entry.space; space != kNone; space = namespaces[space].parent)
      if (namespaces[space].name) names.push_back(namespaces[space].name);
    return names;
  }

  // Returns whether an entry is from a C system header or CUDA's runtime. Those are kept whole, but
  // never refer to C++ libraries.
  bool is_from_c_or_runtime(const Entry& entry) const {
    bool is_from_c = entry.origin == Origin::kOwn && namespaces[entry.space].has_c_linkage &&
                     entry.text->tokens[entry.tokens.begin].is_system;
    return is_from_c || entry.origin == Origin::kRuntime;
  }

  // Returns whether an explicit instantiation may cover the entry. One of a class instantiates all
  // its members, in this object or in a library.
  bool is_instantiated(const Entry& entry) const {
    for (Index at : entry.owners())
      if (entry.text->has(at, kInstantiated) && entry.text->has(at, kNamesAClass)) return true;
    return words.has(entry.word(), kInstantiated) ||
           (entry.parent != kNone && is_instantiated(entries[entry.parent]));
  }

  Words& words;
  std::vector<Entry> entries;
  std::vector<Namespace> namespaces{{"", kNoWord, kNone, false, false}};
  std::vector<Reopening> reopenings;

 private:
  // Finds the next nested namespace first, so that a misparsed entry before it cannot swallow it.
  void read_namespace(Span inside, int space) {
    for (Index at = inside.begin; at < inside.end;) {
      Index next = at, brace = 0;
      while (next < inside.end && !(brace = brace_of_namespace(next, inside.end)))
        next = text_->after(next);
      while (at < next) at = read_entry({at, next}, space, kNone);
      if (!brace) return;
      size_t first = entries.size(), known = namespaces.size();
      Span whole{at, text_->after(brace)};
      read_namespace({brace + 1, whole.end - 1}, open({at, brace}, space));
      // Dropping the namespace in `extern "C" namespace a {}` would pass its linkage to the next
      // declaration.
      bool follows_a_linkage = text_->kind(at - 1) == kLiteral;
      if (namespaces.size() == known && !follows_a_linkage)
        reopenings.push_back({text_, whole, int(first), int(entries.size())});
      at = whole.end;
    }
  }

  // Returns the `{` of a namespace or `extern "C"` block that starts at `at`, or else 0.
  Index brace_of_namespace(Index at, Index limit) const {
    const Text& text = *text_;
    if (text.is(at, "extern") && text.kind(at + 1) == kLiteral)
      at += 2;
    else if (!text.is(at + text.is(at, "inline"), "namespace"))
      return 0;
    else
      while (at < limit && text.kind(at) != '{' && text.kind(at) != ';') at = text.after(at);
    return text.kind(at) == '{' ? at : 0;
  }

  // Returns the namespace that `heading`, the tokens before a `{`, opens inside `space`.
  int open(Span heading, int space) {
    const Text& text = *text_;
    if (text.is(heading.begin, "extern")) return enter(space, text.spelling(heading.begin + 1));
    int outer = space;
    for (Index i = heading.begin; i < heading.end; i = text.after(i)) {
      if (!text.is_name(i)) continue;
      words.add(text.word(i), kNamesANamespace);
      if (text.is(i - 1, "inline") || text.is(i - 2, "inline"))
        inline_names_.push_back(text.word(i));
      space = enter(space, text.spelling(i), text.word(i));
    }
    return space == outer ? enter(space, "") : space;
  }

  int enter(int parent, std::string_view spelling, Word name = kNoWord) {
    for (size_t i = first_namespace_; i < namespaces.size(); ++i)
      if (namespaces[i].parent == parent && namespaces[i].spelling == spelling) return i;
    bool is_inline = is_among(inline_names_, name);
    namespaces.push_back({spelling, is_inline ? kNoWord : name, parent,
                          namespaces[parent].is_local || spelling.empty(),
                          namespaces[parent].has_c_linkage || spelling == "\"C\""});
    return namespaces.size() - 1;
  }

  // Adds the declaration at the start of `rest`, and its members. Returns the token after it.
  Index read_entry(Span rest, int space, int parent) {
    Text& text = *text_;
    Word owner = parent == kNone ? kNoWord : entries[parent].word();
    DeclarationReader reader(text, rest.begin, rest.end, owner, namespaces[space].is_local);
    Entry entry{reader.read(), &text, Origin::kTorch, space, parent};
    for (Index i = entry.tokens.begin; i < entry.tokens.end; ++i) {
      Origin origin = text.kind(i) == kUnknownPragma ? Origin::kOwn : text.tokens[i].origin;
      if (origin < entry.origin) entry.origin = origin;
    }
    int index = entries.size();
    entries.push_back(entry);
    if (entry.form == Entry::kClass && entry.body && entry.origin >= Origin::kLibrary)
      for (Index at = entry.body.begin + 1, end = entry.body.end - 1; at < end;)
        at = is_access_label(at) ? at + 2 : read_entry({at, end}, space, index);
    entries[index].members_end = entries.size();
    note_(*this, index);
    return entry.tokens.end;
  }

  bool is_access_label(Index at) const {
    const Text& text = *text_;
    return text.kind(at + 1) == ':' &&
           (text.is(at, "public") || text.is(at, "private") || text.is(at, "protected"));
  }

  Text* text_ = nullptr;
  void (*note_)(Outline&, int) = nullptr;
  size_t first_namespace_ = 0;  // the current text's first index in `namespaces`
  std::vector<Word> inline_names_;
};
