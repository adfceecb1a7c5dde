// Reductions, and the ops that are built on them.

#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

using N = const Operands&;

View WithoutAxes(View view, unsigned axes) {
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (axes >> axis & 1) view = view.At(axis, 0);
  }
  return view;
}

View FoldLastAxis(N n, Op op, const View& x) { return n.builder.Reduce(op, x, 1u << x.Axis(-1)); }

Rule Reduction(Types types, Op op, bool averages = false) {
  const auto prepare = [=](const Node& node) {
    return [=, keeps_axes = node.bool_attr("keep_dims")](N n) {
      const View& x = n.in(0);
      unsigned axes = 0;
      for (int64_t axis : Integers(n.parameter(1), n.parameter(1).rank() > 0)) {
        Require((axes >> x.Axis(axis) & 1) == 0);
        axes |= 1u << x.Axis(axis);
      }
      View result = n.builder.Reduce(op, x, axes);
      if (averages) result = n.Map(Op::kDiv, {result, n.Like(x.size() / result.size())});
      n.out() = keeps_axes ? result : WithoutAxes(result, axes);
    };
  };
  return {types, prepare, 0b10};
}

Rule Position(Op op) {
  const auto prepare = [=](const Node& node) -> Lowering {
    // A search down a few long columns fills neither our vectors nor our threads.
    const std::optional<Shape> searched = node.inputs[0]->shape_hint;
    const std::optional<Shape> found = node.outputs[0]->shape_hint;
    if (searched && found && searched->size() > 1 << 18 && found->size() > 1 &&
        found->size() < 16 && searched->dim(searched->rank() - 1) == found->size()) {
      return nullptr;
    }
    return [=, type = *TypeOf(node.outputs[0]->dtype)](N n) {
      n.out() = n.builder.Cast(n.builder.Locate(op, n.in(0), n.in(0).Axis(n.number(1))), type);
    };
  };
  return {Types::kNumber, prepare, 0b10};
}

View Shifted(N n) { return n.Map(Op::kSub, {n.in(0), FoldLastAxis(n, Op::kMax, n.in(0))}); }

void Softmax(N n) {
  const View powers = n.Map(Op::kExp, {Shifted(n)});
  const View scale = n.Map(Op::kDiv, {n.Like(1), FoldLastAxis(n, Op::kAdd, powers)});
  n.out() = n.Map(Op::kMul, {powers, scale});
}

void LogSoftmax(N n) {
  const View shifted = Shifted(n);
  const View total = FoldLastAxis(n, Op::kAdd, n.Map(Op::kExp, {shifted}));
  n.out() = n.Map(Op::kSub, {shifted, n.Map(Op::kLog, {total})});
}

// `weigh` gives each class's share of the loss from its negative log-probability.
template <class Weigh>
void CrossEntropy(N n, const View& targets, Weigh weigh) {
  Require(n.in(0).rank == 2 && targets.shape() == n.in(0).shape());
  const View shifted = Shifted(n), powers = n.Map(Op::kExp, {shifted});
  const View total = FoldLastAxis(n, Op::kAdd, powers);
  const View surprise = n.Map(Op::kSub, {n.Map(Op::kLog, {total}), shifted});
  n.out(0) = FoldLastAxis(n, Op::kAdd, weigh(surprise)).At(1, 0);
  n.out(1) = n.Map(Op::kSub, {n.Map(Op::kDiv, {powers, total}), targets});
}

Lowering DenseCrossEntropy(const Node& node) {
  // Only the kernel knows how to broadcast its operands.
  if (node.inputs[0]->shape_hint != node.inputs[1]->shape_hint) return nullptr;
  return [](N n) {
    CrossEntropy(n, n.in(1),
                 [&](const View& surprise) { return n.Map(Op::kMul, {n.in(1), surprise}); });
  };
}

void SparseCrossEntropy(N n) {
  Require(n.in(0).rank == 2 && n.in(1).rank == 1);
  const View classes = n.builder.Iota(n.in(1).type, n.in(0).dims[1]);
  // Looking the labels up checks their range.
  const View labels = n.builder.Gather(classes, n.in(1), 0);
  const View is_target = n.Map(Op::kEqual, {labels.WithNewAxis(1), classes});
  CrossEntropy(n, n.builder.Cast(is_target, n.in(0).type), [&](const View& surprise) {
    return n.Map(Op::kSelect, {is_target, surprise, n.Like(0)});
  });
}

void HalfSquaredNorm(N n) {
  const unsigned axes = (1u << n.in(0).rank) - 1;
  const View halves = n.Map(Op::kMul, {n.Map(Op::kMul, {n.in(0), n.in(0)}), n.Like(0.5)});
  n.out() = WithoutAxes(n.builder.Reduce(Op::kAdd, halves, axes), axes);
}

Lowering BiasGradient(const Node& node) {
  if (node.string_attr("data_format") != "NHWC") return nullptr;
  return [](N n) {
    Require(n.in(0).rank >= 2);
    const unsigned axes = (1u << (n.in(0).rank - 1)) - 1;
    n.out() = WithoutAxes(n.builder.Reduce(Op::kAdd, n.in(0), axes), axes);
  };
}

}  // namespace

void AddReductionRules(Rules& rules) {
  rules.Add({"Sum"}, Reduction(Types::kNumber, Op::kAdd));
  rules.Add({"Mean"}, Reduction(Types::kReal, Op::kAdd, true));
  rules.Add({"Prod"}, Reduction(Types::kNumber, Op::kMul));
  rules.Add({"Max"}, Reduction(Types::kNumber, Op::kMax));
  rules.Add({"Min"}, Reduction(Types::kNumber, Op::kMin));
  rules.Add({"Any"}, Reduction(Types::kAny, Op::kMax));
  rules.Add({"All"}, Reduction(Types::kAny, Op::kMin));
  rules.Add({"ArgMax"}, Position(Op::kMax));
  rules.Add({"ArgMin"}, Position(Op::kMin));
  rules.AddPlain({"Softmax"}, Types::kReal, Softmax);
  rules.AddPlain({"LogSoftmax"}, Types::kReal, LogSoftmax);
  rules.Add({"SoftmaxCrossEntropyWithLogits"}, {Types::kReal, DenseCrossEntropy});
  rules.AddPlain({"SparseSoftmaxCrossEntropyWithLogits"}, Types::kReal, SparseCrossEntropy);
  rules.AddPlain({"L2Loss"}, Types::kReal, HalfSquaredNorm);
  rules.Add({"BiasAddGrad"}, {Types::kNumber, BiasGradient});
}

}  // namespace sluice::math
