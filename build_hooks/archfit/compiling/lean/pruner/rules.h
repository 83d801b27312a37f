// Solves rules of the form "select this entry once all these facts hold" by forward chaining.
#pragma once

#include "words.h"

using Fact = uint32_t;

class Rules {
 public:
  explicit Rules(size_t facts) : holds_(facts), first_waiting_(facts, kNone) {}

  Fact add_fact() {
    holds_.push_back(false);
    first_waiting_.push_back(kNone);
    return holds_.size() - 1;
  }

  // To add a rule, call `need` for each of its conditions, and then `conclude` with its entry.
  void need(Fact fact) { needs_.push_back(fact); }
  void conclude(int entry) {
    ready_.push_back(rules_.size());
    rules_.push_back({entry, first_need_, uint32_t(needs_.size()), kNone});
    first_need_ = needs_.size();
  }

  bool holds(Fact fact) const { return holds_[fact]; }
  void establish(Fact fact) {
    if (holds_[fact]) return;
    holds_[fact] = true;
    for (int i = first_waiting_[fact]; i != kNone; i = rules_[i].next_waiting) ready_.push_back(i);
  }

  // Returns the entry of the next rule whose conditions all hold, or kNone if there is no such rule
  // left.
  int next() {
    while (looked_at_ < ready_.size()) {
      int index = ready_[looked_at_++];
      Rule& rule = rules_[index];
      while (rule.next_need < rule.needs_end && holds_[needs_[rule.next_need]]) ++rule.next_need;
      if (rule.next_need == rule.needs_end) return rule.entry;
      rule.next_waiting = first_waiting_[needs_[rule.next_need]];
      first_waiting_[needs_[rule.next_need]] = index;
    }
    return kNone;
  }

 private:
  struct Rule {
    int entry;
    uint32_t next_need, needs_end;
    int next_waiting;  // the next rule that waits for the same fact
  };

  std::vector<char> holds_;
  std::vector<int> first_waiting_;
  std::vector<Fact> needs_;
  uint32_t first_need_ = 0;  // where the unfinished rule's conditions start in needs_
  std::vector<Rule> rules_;
  std::vector<int> ready_;  // the queue of rules to check
  size_t looked_at_ = 0;
};
