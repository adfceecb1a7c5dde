// Sets of the things that a fetch sets off or requires: effects and placeholders.
//
// Equal sets are equal integers. Sets share their parts, so that one per node stays cheap.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_NEEDS_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_NEEDS_H_

#include <array>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace sluice::functionalize {

using NeedSet = int;
inline constexpr NeedSet kNoNeeds = 0;

// Binary tries over the members' numbers.
class NeedSets {
 public:
  explicit NeedSets(int most_members) {
    while ((int64_t{1} << height_) < most_members) ++height_;
  }

  // A set of one member that no set has held before.
  NeedSet NewMember() {
    NeedSet set = kLeaf;
    for (int bit = 0; bit < height_; ++bit) {
      set = (members_ >> bit) & 1 ? Pair(kNoNeeds, set) : Pair(set, kNoNeeds);
    }
    ++members_;
    return set;
  }

  NeedSet Union(NeedSet a, NeedSet b) { return Combine(a, b, /*unite=*/true); }
  NeedSet Intersection(NeedSet a, NeedSet b) { return Combine(a, b, /*unite=*/false); }
  bool Contains(NeedSet whole, NeedSet part) { return Union(whole, part) == whole; }

 private:
  using Halves = std::pair<NeedSet, NeedSet>;
  static constexpr NeedSet kLeaf = 1;

  NeedSet Pair(NeedSet low, NeedSet high) {
    if (low == kNoNeeds && high == kNoNeeds) return kNoNeeds;
    const auto [entry, added] = unique_.try_emplace({low, high}, halves_.size());
    if (added) halves_.push_back({low, high});
    return entry->second;
  }

  NeedSet Combine(NeedSet a, NeedSet b, bool unite) {
    if (a > b) std::swap(a, b);
    if (a == b) return a;
    if (a == kNoNeeds) return unite ? b : a;
    if (auto known = results_[unite].find({a, b}); known != results_[unite].end()) {
      return known->second;
    }
    const NeedSet low = Combine(halves_[a].first, halves_[b].first, unite);
    const NeedSet set = Pair(low, Combine(halves_[a].second, halves_[b].second, unite));
    return results_[unite][{a, b}] = set;
  }

  int height_ = 0;
  int members_ = 0;
  std::vector<Halves> halves_ = {{}, {}};
  absl::flat_hash_map<Halves, NeedSet> unique_;
  std::array<absl::flat_hash_map<Halves, NeedSet>, 2> results_;
};

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_NEEDS_H_
