// Annotates each declaration as it is parsed: records its name's traits, and any effect that it has
// even if nothing uses it.
#pragma once

#include "outline.h"

// Returns whether a class may have an implicit converting constructor.
inline bool may_convert(const Outline& outline, int index) {
  const Entry& type = outline.entries[index];
  const Text& text = *type.text;
  if (type.origin < Origin::kLibrary) return true;  // its members are not parsed
  for (int i : outline.members_of(index)) {
    const Entry& member = outline.entries[i];
    if (member.form == Entry::kUnparsed && !member.is_friend) {
      bool inherits_constructors = text.is(member.tokens.begin, "using");
      if (inherits_constructors || text.mentions(member.tokens, type.word())) return true;
    } else if (member.is_constructor() && !member.is_explicit && member.parameters) {
      Index first = member.parameters.begin + text.is(member.parameters.begin, "const");
      bool copies = text.word(first) == type.word() && text.kind(first + 1) == '&';
      if (!copies && member.required_parameters().size() < 2) return true;
    }
  }
  return false;
}

// Records what kind of thing the entry's name stands for.
inline void note_name(Outline& outline, int index) {
  const Entry& entry = outline.entries[index];
  const Text& text = *entry.text;
  bool is_member = entry.parent != kNone;
  bool is_from_c = !is_member && outline.namespaces[entry.space].has_c_linkage;
  if (is_from_c && text.is(entry.tokens.begin, "typedef"))
    outline.words.add(text.word(entry.tokens.end - 2), kNamesACType | kNamesAnAlias);
  uint32_t traits = 0;
  if (entry.form == Entry::kClass) {
    traits = kNamesAClass | (is_from_c ? kNamesACType : 0);
    traits |= may_convert(outline, index) ? kConverts : 0;
  } else if (entry.form == Entry::kFunction) {
    traits = (entry.is_kernel ? kNamesAKernel : 0) | (entry.is_virtual ? kNamesAVirtual : 0);
  } else if (entry.form == Entry::kVariable && !is_member) {
    traits = kNamesAValue;
  } else if (entry.form == Entry::kEnum || (entry.is_new_name && !is_member)) {
    traits = kNamesAnAlias;  // like an alias's type, an enum can be used without its name
  }
  if (entry.form == Entry::kEnum)
    for (Index i = entry.enumerators.begin; i < entry.enumerators.end; ++i)
      outline.words.add(text.word(i), kNamesAValue);
  if (entry.form != Entry::kUnparsed) outline.words.add(entry.word(), traits);
}

inline bool starts_an_instantiation(const Text& text, Index at) {
  return text.is(at, "template") && text.kind(at + 1) != '<' && text.kind(at - 1) != kScope &&
         !text.follows_a_dot(at);
}

// Marks the names in an explicit instantiation as kInstantiated. It marks all that are outside
// brackets, so the template's name is among them however it is written. The instantiation need not
// start the entry, since an unparsed entry may hold a pragma or several declarations.
inline void note_instantiation(const Entry& entry) {
  const Text& text = *entry.text;
  Index at = entry.tokens.begin;
  while (at < entry.tokens.end && !starts_an_instantiation(text, at)) at = text.after(at);
  for (int depth = 0; at < entry.tokens.end; at = text.after(at))
    if ((depth += text.angle(at)) <= 0 && text.is_name(at))
      text.words.add(text.word(at), kInstantiated);
}

// Keeps a function that names a kernel. Naming a kernel template instantiates it in the binary,
// even if the function is never called.
inline void note_launch(Entry& entry) {
  if (!entry.is_free_function() || entry.is_template) return;
  for (Index i = entry.body.begin; i < entry.body.end; ++i)
    entry.has_effect |= entry.text->has(i, kNamesAKernel);
}

// Keeps a class whose static member has an initializer, which runs even if nothing names the class.
// In a template it runs if any code instantiates the template, even code that never runs. A stub
// could remove that instantiation, so such a template in torch rules out pruning.
inline void note_initializer(Outline& outline, int index) {
  const Entry& entry = outline.entries[index];
  bool is_variable = entry.form == Entry::kVariable;
  bool is_defined = entry.parent == kNone ? is_variable && (entry.has_value || !entry.is_const)
                                          : (is_variable || entry.form == Entry::kUnparsed) &&
                                                entry.is_inline && entry.is_static;
  if (!is_defined || entry.is_constexpr || entry.is_extern) return;
  for (; index != kNone; index = outline.entries[index].parent) {
    Entry& holder = outline.entries[index];
    if (holder.is_template && entry.origin != Origin::kTorch) return;
    if (holder.is_template)
      throw CannotPrune{"a template may have a static initializer: ",
                        outline.words.spelling(holder.word())};
    holder.has_effect |= holder.form == Entry::kClass;
  }
}

// Avoids emitting an unused vtable. A compiler emits the vtable, and so all virtual functions,
// where the key function is defined: the first virtual function that the class does not declare
// inline. If there is only one candidate and its definition is inline, declaring it inline in the
// class too defers the vtable until something needs it.
inline void defer_vtable(Outline& outline, int index) {
  const Entry& definition = outline.entries[index];
  std::vector<Index> owners = definition.owners();
  if (!definition.is_inline || owners.size() != 1 || !definition.may_be_virtual()) return;
  if (definition.is_template) return;
  auto is_its_class = [&](const Entry& type) {
    return type.form == Entry::kClass && type.body && type.space == definition.space &&
           type.parent == kNone && type.word() == definition.text->word(owners[0]);
  };
  while (index != kNone && !is_its_class(outline.entries[index])) --index;
  if (index == kNone) return;
  std::vector<Entry*> candidates;
  for (int i : outline.members_of(index)) {
    Entry& member = outline.entries[i];
    bool is_destructor = member.is_special && !member.is_operator && !member.is_constructor();
    bool is_elsewhere = !member.body && !member.has_value && !member.is_inline;
    if (member.form == Entry::kUnparsed
            ? !member.is_friend
            : (member.may_be_virtual() || is_destructor) && is_elsewhere)
      candidates.push_back(&member);
  }
  if (candidates.size() == 1 && candidates[0]->word() == definition.word())
    candidates[0]->becomes_inline = true;
}

inline void annotate_entry(Outline& outline, int index) {
  Entry& entry = outline.entries[index];
  note_launch(entry);
  note_name(outline, index);
  note_instantiation(entry);
  if (entry.origin >= Origin::kLibrary) note_initializer(outline, index);
  if (entry.origin == Origin::kTorch) defer_vtable(outline, index);
}
