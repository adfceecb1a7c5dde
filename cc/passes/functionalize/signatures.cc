#include "cc/passes/functionalize/signatures.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "tensorflow/core/framework/function.h"

namespace sluice::functionalize {
namespace {

using ArgDef = tensorflow::OpDef::ArgDef;

std::string ItemName(absl::string_view list, const absl::AlphaNum& index) {
  return absl::StrCat(list, "_item_", index);
}

void Flatten(const tensorflow::NameAttrList& call,
             google::protobuf::RepeatedPtrField<ArgDef>* args) {
  absl::flat_hash_set<std::string> names;
  for (const ArgDef& arg : std::exchange(*args, {})) {
    bool is_type_list;
    tensorflow::DataTypeVector types;
    // Reading the function has checked this.
    tensorflow::ArgNumType(tensorflow::AttrSlice(&call.attr()), arg, &is_type_list, &types)
        .IgnoreError();
    for (int i = 0; i < types.size(); ++i) {
      ArgDef& item = *args->Add() = arg;
      if (IsList(arg)) item.set_name(ItemName(arg.name(), i));
      if (!names.insert(item.name()).second) Refuse("it declares '", item.name(), "' twice");
      item.set_type(types[i]);
      item.clear_type_attr();
      item.clear_number_attr();
      item.clear_type_list_attr();
    }
  }
}

}  // namespace

bool IsList(const ArgDef& arg) {
  return !arg.number_attr().empty() || !arg.type_list_attr().empty();
}

void Specialize(const Body& body, const tensorflow::NameAttrList& call,
                tensorflow::FunctionDef* function) {
  tensorflow::OpDef& signature = *function->mutable_signature();
  if (absl::c_any_of(signature.input_arg(), IsList)) {
    // These go by position.
    function->clear_arg_attr();
    function->clear_resource_arg_unique_id();
  }
  Flatten(call, signature.mutable_input_arg());
  Flatten(call, signature.mutable_output_arg());
  for (int i = 0; i < body.arguments.size(); ++i) {
    signature.mutable_input_arg(i)->set_name(body.arguments[i]->name());
  }
  signature.clear_attr();
}

void RenameListItems(const ListSignatures& calls, tensorflow::FunctionDef* caller) {
  if (calls.empty()) return;
  const auto rename = [&](std::string& tensor) {
    const std::vector<absl::string_view> parts = absl::StrSplit(tensor, ':');
    const auto call = calls.find(parts[0]);
    if (parts.size() != 3 || call == calls.end()) return;
    for (const ArgDef& output : call->second->output_arg()) {
      if (output.name() != parts[1] || !IsList(output)) continue;
      tensor = absl::StrCat(parts[0], ":", ItemName(parts[1], parts[2]), ":0");
      return;
    }
  };
  for (NodeDef& node : *caller->mutable_node_def()) absl::c_for_each(*node.mutable_input(), rename);
  for (auto& [result, tensor] : *caller->mutable_ret()) rename(tensor);
}

}  // namespace sluice::functionalize
