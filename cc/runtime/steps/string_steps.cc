// Ops on single strings, counted in bytes.
#include <algorithm>
#include <charconv>
#include <string_view>

#include "absl/algorithm/container.h"
#include "cc/runtime/steps/lambda_step.h"
#include "tsl/platform/tstring.h"

namespace sluice {
namespace {

using tsl::tstring;

bool IsOnStrings(const Node& node) { return node.inputs[0]->dtype == tensorflow::DT_STRING; }

std::string_view TextOf(const Value& value) { return *value.data<tstring>(); }

bool WriteText(Frame& frame, Value& out, std::string_view text) {
  tstring* result = frame.Allocate<tstring>(out, Shape());
  if (result != nullptr) result->assign(text.data(), text.size());
  return result != nullptr;
}

std::unique_ptr<Step> MakeJoin(const Node& node, Binder& binder) {
  if (node.inputs.empty() || !IsOnStrings(node)) return nullptr;
  std::vector<Input> parts;
  for (const Wire* wire : node.inputs) parts.push_back(binder.input(wire));
  return StepFrom([parts, separator = node.string_attr("separator"),
                   out = OutputOf(node, binder)](Frame& frame) {
    if (absl::c_any_of(parts, [](const Input& part) { return part->rank() != 0; })) return false;
    // Appending in place makes a string that grows in a loop cost amortised constant time.
    tstring* result = parts[0]->data<tstring>()->type() == tstring::Type::LARGE
                          ? frame.TakeOver<tstring>(parts[0], *out)
                          : nullptr;
    if (result == nullptr) {
      if (!WriteText(frame, *out, TextOf(*parts[0]))) return false;
      result = const_cast<tstring*>(out->data<tstring>());
    }
    for (int i = 1; i < parts.size(); ++i) {
      if (!separator.empty()) result->append(separator.data(), separator.size());
      result->append(*parts[i]->data<tstring>());
    }
    return true;
  });
}

std::unique_ptr<Step> MakeComparison(const Node& node, Binder& binder) {
  if (!IsOnStrings(node)) return nullptr;
  return StepFrom([x = InputOf(node, binder, 0), y = InputOf(node, binder, 1),
                   out = OutputOf(node, binder), is_equal = node.op == "Equal"](Frame&) {
    if ((x->rank() | y->rank()) != 0) return false;
    out->set_scalar((TextOf(*x) == TextOf(*y)) == is_equal);
    return true;
  });
}

std::unique_ptr<Step> MakeLength(const Node& node, Binder& binder) {
  if (node.string_attr("unit") != "BYTE") return nullptr;
  return StepFrom([in = InputOf(node, binder, 0), out = OutputOf(node, binder)](Frame&) {
    if (in->rank() != 0) return false;
    out->set_scalar<int32_t>(TextOf(*in).size());
    return true;
  });
}

std::unique_ptr<Step> MakeSubstr(const Node& node, Binder& binder) {
  if (node.string_attr("unit") != "BYTE") return nullptr;
  return StepFrom([in = InputOf(node, binder, 0), start = InputOf(node, binder, 1),
                   length = InputOf(node, binder, 2), out = OutputOf(node, binder)](Frame& frame) {
    if ((in->rank() | start->rank() | length->rank()) != 0) return false;
    const std::string_view text = TextOf(*in);
    const int64_t position = start->index() + (start->index() < 0 ? text.size() : 0);
    // A negative length becomes a huge one, which takes the rest.
    return position >= 0 && position <= text.size() &&
           WriteText(frame, *out, text.substr(position, length->index()));
  });
}

std::unique_ptr<Step> MakeAsString(const Node& node, Binder& binder) {
  if (!IsIndexType(node.inputs[0]->dtype) || node.int_attr("precision") != -1 ||
      node.int_attr("width") != -1 || node.bool_attr("scientific") || node.bool_attr("shortest") ||
      !node.string_attr("fill").empty()) {
    return nullptr;
  }
  return StepFrom([in = InputOf(node, binder, 0), out = OutputOf(node, binder)](Frame& frame) {
    if (in->rank() != 0) return false;
    char digits[24];
    const char* end = std::to_chars(std::begin(digits), std::end(digits), in->index()).ptr;
    return WriteText(frame, *out, {digits, static_cast<size_t>(end - digits)});
  });
}

const bool registered =
    RegisterStep({"StringJoin", "Add", "AddV2"}, MakeJoin, Priority::kSpecial) &&
    RegisterStep({"Equal", "NotEqual"}, MakeComparison, Priority::kSpecial) &&
    RegisterStep({"StringLength"}, MakeLength) && RegisterStep({"Substr"}, MakeSubstr) &&
    RegisterStep({"AsString"}, MakeAsString);

}  // namespace
}  // namespace sluice
