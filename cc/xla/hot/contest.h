// Finds the fastest way to run a loop by letting the candidates take turns.
//
// Candidate 0 is the step list. Each turn reports its cost per iteration, overheads included, and
// medians decide. Verdicts expire, since they may rest on noise or on data that has changed.
// Not thread-safe.
#ifndef SLUICE_CC_XLA_HOT_CONTEST_H_
#define SLUICE_CC_XLA_HOT_CONTEST_H_

#include <cstdint>
#include <vector>

namespace sluice::jit {

class Contest {
 public:
  static constexpr int kStepList = 0;

  explicit Contest(int candidates) : costs_(candidates) {}

  // The winner, or else the candidate whose turn it is.
  int Next(int64_t now_ns);
  void Report(int candidate, int64_t ns, int64_t trips);
  bool is_decided() const { return winner_ >= 0; }

 private:
  double Median(int candidate) const;
  int Leader() const;
  bool IsContending(int candidate) const;

  std::vector<std::vector<double>> costs_;
  int64_t spent_ns_ = 0;
  int64_t expiry_ns_ = 0;
  int verdicts_ = 0;
  int winner_ = -1;
};

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOT_CONTEST_H_
