#include "cc/passes/functionalize/library.h"

#include "cc/passes/functionalize/refusal.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/lib/strings/proto_serialization.h"
#include "tensorflow/core/platform/fingerprint.h"

namespace sluice::functionalize {
namespace {

using tensorflow::FunctionDef;
using tensorflow::NameAttrList;

void VisitFunctions(google::protobuf::Map<std::string, tensorflow::AttrValue>* attrs,
                    absl::FunctionRef<void(NameAttrList*)> visitor) {
  const auto visit = [&](NameAttrList* function) {
    VisitFunctions(function->mutable_attr(), visitor);
    visitor(function);
  };
  for (auto& [key, value] : *attrs) {
    if (value.has_func()) visit(value.mutable_func());
    if (value.list().func_size() == 0) continue;
    for (NameAttrList& function : *value.mutable_list()->mutable_func()) visit(&function);
  }
}

}  // namespace

Library::Library(tensorflow::FunctionDefLibrary* functions) : proto_(functions) {
  for (const FunctionDef& function : functions->function()) {
    functions_.try_emplace(function.signature().name(), &function);
  }
}

const tensorflow::OpRegistrationData* Library::FindOp(const std::string& name) {
  const auto [entry, added] = ops_.try_emplace(name, nullptr);
  if (added) entry->second = tensorflow::OpRegistry::Global()->LookUp(name);
  return entry->second;
}

const FunctionDef* Library::FindFunction(absl::string_view name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? nullptr : found->second;
}

const tensorflow::OpDef* Library::FindSignature(const std::string& name) {
  if (const FunctionDef* function = FindFunction(name)) return &function->signature();
  const tensorflow::OpRegistrationData* op = FindOp(name);
  return op ? &op->op_def : nullptr;
}

FunctionDef* Library::NewFunction() {
  return google::protobuf::Arena::Create<FunctionDef>(proto_->GetArena());
}

void Library::Add(FunctionDef* function) {
  if (functions_.try_emplace(function->signature().name(), function).second) {
    proto_->mutable_function()->AddAllocated(function);
  }
}

std::string NameByContent(absl::string_view stem, const google::protobuf::MessageLite& content) {
  std::string bytes;
  if (!tensorflow::SerializeToStringDeterministic(content, &bytes)) {
    Refuse("function '", stem, "' is larger than 2 GiB");
  }
  return absl::StrCat(stem, "_", absl::Hex(tensorflow::Fingerprint64(bytes), absl::kZeroPad16));
}

void ForEachFunctionAttr(tensorflow::NodeDef* node,
                         absl::FunctionRef<void(NameAttrList*)> visitor) {
  VisitFunctions(node->mutable_attr(), visitor);
}

void ForEachFunctionAttr(const tensorflow::NodeDef& node,
                         absl::FunctionRef<void(const NameAttrList&)> visitor) {
  // The walk itself changes nothing.
  ForEachFunctionAttr(const_cast<tensorflow::NodeDef*>(&node),
                      [&](NameAttrList* function) { visitor(*function); });
}

}  // namespace sluice::functionalize
