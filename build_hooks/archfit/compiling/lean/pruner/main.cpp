// Usage: pruner [--no-stubs] [--torch=PREFIX | --library=PREFIX | --runtime=PREFIX]... FILE...
//
// Removes the declarations that a source cannot use from each preprocessed FILE, and keeps the
// original as FILE.full. The files are one source's texts for the host and for each GPU target. All
// lose the same declarations, so that the host launches only kernels that exist.
//
// The passes are: split the text into tokens (lexer.h), parse its declarations (outline.h), choose
// function bodies to replace with stubs (live.h), choose declarations to keep (kept.h), and write
// the result (edits.h, writer.h).
#include <cstdio>

#include "annotate.h"
#include "edits.h"
#include "kept.h"
#include "lexer.h"
#include "live.h"
#include "writer.h"

namespace {

std::string_view contents_of(const char* name) {
  FILE* file = fopen(name, "rb");
  if (!file || fseek(file, 0, SEEK_END)) throw CannotPrune{"cannot read ", name};
  size_t size = ftell(file);
  if (size >> 31) throw CannotPrune{"over 2 GB: ", name};
  char* characters = new char[size + 32]();
  rewind(file);
  if (fread(characters, 1, size, file) != size) throw CannotPrune{"cannot read ", name};
  fclose(file);
  return {characters, size};
}

void replace(const char* name, const Text& text) {
  char full[8192];
  snprintf(full, sizeof full, "%s.full", name);
  FILE* file = rename(name, full) ? nullptr : fopen(name, "wb");
  if (file) Writer(text, file).write();
  if (!file || ferror(file) || fclose(file)) {
    perror(name);  // archfit recognizes a full disk by this message
    exit(1);
  }
}

}  // namespace

int main(int count, char** arguments) try {
  std::vector<Prefix> prefixes;
  int first = 1;
  bool may_stub = true;
  for (; first < count && starts_with(arguments[first], "--"); ++first) {
    std::string_view option = arguments[first], value = option.substr(option.find('=') + 1);
    if (starts_with(option, "--torch=")) prefixes.push_back({value, Origin::kTorch});
    if (starts_with(option, "--library=")) prefixes.push_back({value, Origin::kLibrary});
    if (starts_with(option, "--runtime=")) prefixes.push_back({value, Origin::kRuntime});
    may_stub &= option != "--no-stubs";
  }
  Words words;
  std::vector<Word> implicitly_used = words.numbers(kImplicitlyUsed);
  std::vector<Word> called_by_libraries = words.numbers(kCalledByLibraries);
  Outline outline(words);
  std::vector<Text> texts;
  for (int i = first; i < count; ++i) texts.push_back({contents_of(arguments[i]), words});
  for (Text& text : texts) {
    Lexer(text, prefixes).read();
    outline.add(text, annotate_entry);
    for (Word word : text.words_of_pragmas) implicitly_used.push_back(word);
  }
  if (may_stub) LivenessAnalysis(outline).mark_stubs(called_by_libraries);
  KeepAnalysis(outline).mark(implicitly_used);
  edit_texts(outline);
  for (int i = first; i < count; ++i) replace(arguments[i], texts[i - first]);
  return 0;
} catch (const CannotPrune& refusal) {
  fprintf(stderr, "%s%.*s\n", refusal.reason, int(refusal.name.size()), refusal.name.data());
  return 1;
}
