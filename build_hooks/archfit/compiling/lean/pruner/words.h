// Interns words (identifiers and keywords) as numbers, and records each word's traits.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

using Word = uint32_t;
constexpr Word kNoWord = 0;
constexpr int kNone = -1;  // an absent index

inline bool is_among(const std::vector<Word>& words, Word word) {
  for (Word other : words)
    if (other == word) return true;
  return false;
}

// Thrown when a text cannot be pruned safely, so that archfit compiles with the full headers.
struct CannotPrune {
  const char* reason;
  std::string_view name = "";
};

enum Trait : uint32_t {
  kSpecifier = 1 << 0,  // may precede a declared name, but is not a type
  kBuiltinType = 1 << 1,
  kClassKey = 1 << 2,
  kTypeOf = 1 << 3,  // decltype and the like
  kAttribute = 1 << 4,
  kOtherKeyword = 1 << 5,
  kKeyword = kSpecifier | kBuiltinType | kClassKey | kTypeOf | kAttribute | kOtherKeyword,
  kCast = 1 << 6,
  kPassiveAttribute = 1 << 7,  // an attribute that never forces unused code to be emitted
  kCoroutine = 1 << 8,
  // Each kNames trait says that the texts declare something of that kind with this name.
  kNamesAClass = 1 << 9,
  kNamesANamespace = 1 << 10,
  kNamesAnAlias = 1 << 11,
  kNamesAValue = 1 << 12,
  kNamesAKernel = 1 << 13,
  kNamesAVirtual = 1 << 14,
  kNamesACType = 1 << 15,
  kConverts = 1 << 16,         // a class that other types may convert to implicitly
  kInstantiated = 1 << 17,     // mentioned in an explicit instantiation
  kIdentifiesTypes = 1 << 18,  // torch's type IDs, which depend on how gcc prints a type
};

class Words {
 public:
  Words() {
    number("");
    mark(kSpecifier,
         "inline __inline __inline__ constexpr consteval constinit static extern explicit mutable "
         "const volatile thread_local __thread typename virtual friend typedef __extension__ "
         "__restrict __restrict__ register");
    mark(kBuiltinType,
         "void bool char wchar_t char8_t char16_t char32_t short int long signed unsigned float "
         "double auto __int128 _Complex __complex__");
    mark(kClassKey, "class struct union enum");
    mark(kTypeOf, "decltype __decltype typeof __typeof __typeof__ __underlying_type");
    mark(kAttribute, "__attribute__ __attribute alignas");
    mark(kOtherKeyword,
         "and or xor bitand bitor not compl not_eq new delete sizeof alignof throw"
         " noexcept requires asm __asm __asm__ try "
         "public protected private return else case do static_assert using namespace template "
         "concept");
    mark(kCast, "static_cast reinterpret_cast const_cast");
    mark(kCoroutine, "co_await co_yield co_return");
    mark(kIdentifiesTypes, "TypeMeta TypeIdentifier get_type_index get_fully_qualified_type_name");
    mark(kPassiveAttribute,
         "gnu __gnu__ clang may_alias __may_alias__ __vector_size__ visibility __visibility__ "
         "always_inline __always_inline__ noinline "
         "__noinline__ deprecated __deprecated__ nodiscard __nodiscard__ maybe_unused "
         "__maybe_unused__ unused __unused__ noreturn __noreturn__ aligned __aligned__ cold "
         "__cold__ warn_unused_result __warn_unused_result__ lifetimebound no_sanitize host "
         "device __gnu_inline__ __artificial__ __abi_tag__ __const__ const __pure__ pure "
         "__nonnull__ __nothrow__ nothrow __leaf__ __target__ __malloc__ __format__ "
         "__returns_nonnull__");
  }

  // Returns a word's number, and assigns one if the word is new.
  Word number(std::string_view spelling) {
    if (2 * spellings_.size() >= table_.size()) grow();
    Word& slot = slot_of(spelling);
    if (slot == kEmpty) {
      slot = spellings_.size();
      spellings_.push_back(spelling);
      traits_.push_back(0);
    }
    return slot;
  }

  size_t size() const { return spellings_.size(); }
  std::string_view spelling(Word word) const { return spellings_[word]; }
  bool has(Word word, uint32_t any_of) const { return traits_[word] & any_of; }
  void add(Word word, uint32_t traits) { traits_[word] |= word == kNoWord ? 0 : traits; }

  // Returns the numbers of the words in a space-separated list.
  std::vector<Word> numbers(std::string_view list) {
    std::vector<Word> words;
    for (size_t at = 0, end; at < list.size(); at = end + 1) {
      if ((end = list.find(' ', at)) == list.npos) end = list.size();
      words.push_back(number(list.substr(at, end - at)));
    }
    return words;
  }

 private:
  static constexpr Word kEmpty = ~Word(0);

  void mark(Trait trait, std::string_view list) {
    for (Word word : numbers(list)) add(word, trait);
  }

  // This is a custom hash table, because std::unordered_map would double both the compile time and
  // the run time of this program.
  Word& slot_of(std::string_view spelling) {
    size_t at = std::hash<std::string_view>()(spelling);
    for (;; ++at) {
      Word& slot = table_[at & (table_.size() - 1)];
      if (slot == kEmpty || spellings_[slot] == spelling) return slot;
    }
  }

  void grow() {
    table_.assign(table_.empty() ? 1024 : 4 * table_.size(), kEmpty);
    for (Word word = 0; word < spellings_.size(); ++word) slot_of(spellings_[word]) = word;
  }

  std::vector<Word> table_;
  std::vector<std::string_view> spellings_;
  std::vector<uint32_t> traits_;
};
