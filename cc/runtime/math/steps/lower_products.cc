// Matrix products and Einsum.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

using N = const Operands&;

View Multiply(N n, bool turns_a, bool turns_b) {
  const auto operand = [&](int i, bool turns) {
    const View& view = n.in(i);
    return turns ? view.Swapped(view.Axis(-2), view.Axis(-1)) : view;
  };
  return n.builder.Product(operand(0, turns_a), operand(1, turns_b));
}

Lowering MatMul(const Node& node) {
  // TensorFlow's kernel is better at streaming such a matrix past a few rows.
  const std::optional<Shape>&right = node.inputs[1]->shape_hint,
        &result = node.outputs[0]->shape_hint;
  if (right && result && result->rank() == 2 && right->size() > 1 << 22 && result->dim(0) > 6 &&
      result->dim(0) < 64) {
    return nullptr;
  }
  return [a = node.bool_attr("transpose_a"), b = node.bool_attr("transpose_b")](N n) {
    Require(n.in(0).rank == 2 && n.in(1).rank == 2);
    n.out() = Multiply(n, a, b);
  };
}

Lowering BatchMatMul(const Node& node) {
  if (node.outputs[0]->dtype != node.inputs[0]->dtype) return nullptr;
  const bool broadcasts = node.op != "BatchMatMul";
  return [=, a = node.bool_attr("adj_x"), b = node.bool_attr("adj_y")](N n) {
    const View &x = n.in(0), &y = n.in(1);
    Require(x.rank >= 2 && y.rank >= 2);
    Require(broadcasts || x.shape().first(x.rank - 2) == y.shape().first(y.rank - 2));
    n.out() = Multiply(n, a, b);
  };
}

bool Has(std::string_view labels, char label) { return labels.find(label) != labels.npos; }

// The labels of `from` that are, or are not, in each of two other terms.
std::string Pick(std::string_view from, std::string_view a, bool in_a, std::string_view b,
                 bool in_b) {
  std::string picked;
  for (char label : from) {
    if (Has(a, label) == in_a && Has(b, label) == in_b) picked += label;
  }
  return picked;
}

// Reorders axes that are labelled `from`.
View Arranged(const View& view, std::string_view from, std::string_view to) {
  Require(view.rank == from.size());
  View arranged = view;
  for (int axis = 0; axis < view.rank; ++axis) {
    const size_t source = from.find(to[axis]);
    Require(source < kMaxRank);
    arranged.dims[axis] = view.dims[source];
    arranged.strides[axis] = view.strides[source];
  }
  return arranged;
}

// Covers two operands with no ellipsis, diagonal or axis that only one term has.
Lowering Einsum(const Node& node) {
  const std::vector<std::string> terms =
      absl::StrSplit(node.string_attr("equation"), absl::ByAnyChar(",>"));
  if (node.inputs.size() != 2 || terms.size() != 3 || !absl::EndsWith(terms[1], "-"))
    return nullptr;
  const std::string a = terms[0], b = terms[1].substr(0, terms[1].size() - 1), out = terms[2];
  const std::string batch = Pick(out, a, true, b, true), rows = Pick(a, b, false, out, true);
  const std::string inner = Pick(a, b, true, out, false), cols = Pick(b, a, false, out, true);
  const std::string left = batch + rows + inner, right = batch + inner + cols,
                    result = batch + rows + cols;
  for (const auto& [term, arranged] : {std::pair{a, left}, {b, right}, {out, result}}) {
    const auto is_unique_letter = [&term = term](char label) {
      return absl::ascii_isalpha(label) && term.find(label) == term.rfind(label);
    };
    if (term.size() != arranged.size() ||
        !std::all_of(term.begin(), term.end(), is_unique_letter)) {
      return nullptr;
    }
  }
  return [=](N n) {
    const View x = Arranged(n.in(0), a, left), y = Arranged(n.in(1), b, right);
    const Sizes batches = x.shape().first(batch.size()), depths = x.shape().last(inner.size());
    Require(batches == y.shape().first(batch.size()) &&
            depths == y.shape().subspan(batch.size(), inner.size()));
    const int64_t count = View::Dense(x.type, batches, 0).size();
    const int64_t depth = View::Dense(x.type, depths, 0).size();
    const View product =
        n.builder.Product(n.builder.Reshape(x, {count, x.size() / count / depth, depth}),
                          n.builder.Reshape(y, {count, depth, y.size() / count / depth}));
    Dims dims(x.dims, x.dims + x.rank - inner.size());
    dims.insert(dims.end(), y.dims + y.rank - cols.size(), y.dims + y.rank);
    n.out() = Arranged(n.builder.Reshape(product, dims), result, out);
  };
}

}  // namespace

void AddProductRules(Rules& rules) {
  rules.Add({"MatMul"}, {Types::kReal, MatMul});
  rules.Add({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}, {Types::kReal, BatchMatMul});
  rules.Add({"Einsum"}, {Types::kReal, Einsum});
}

}  // namespace sluice::math
