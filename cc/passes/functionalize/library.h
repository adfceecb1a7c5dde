// The ops and functions that one conversion can call, with the functions it has made.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_LIBRARY_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_LIBRARY_H_

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "tensorflow/core/framework/function.pb.h"

namespace tensorflow {
struct OpRegistrationData;
}

namespace sluice::functionalize {

class Library {
 public:
  // `functions` lives on an arena, and receives the new functions.
  explicit Library(tensorflow::FunctionDefLibrary* functions);

  // Each returns null for a name it does not know.
  const tensorflow::OpRegistrationData* FindOp(const std::string& name);
  const tensorflow::FunctionDef* FindFunction(absl::string_view name) const;
  const tensorflow::OpDef* FindSignature(const std::string& name);

  tensorflow::FunctionDef* NewFunction();
  // Adds a function from NewFunction, unless one of its name is there already.
  void Add(tensorflow::FunctionDef* function);

 private:
  tensorflow::FunctionDefLibrary* proto_;
  absl::flat_hash_map<std::string, const tensorflow::FunctionDef*> functions_;
  absl::flat_hash_map<std::string, const tensorflow::OpRegistrationData*> ops_;
};

// `stem` and a hash of `content`, so that converted graphs can be loaded side by side.
std::string NameByContent(absl::string_view stem, const google::protobuf::MessageLite& content);

// Visits each function named in the attributes of `node`, at any depth.
void ForEachFunctionAttr(const tensorflow::NodeDef& node,
                         absl::FunctionRef<void(const tensorflow::NameAttrList&)> visitor);
void ForEachFunctionAttr(tensorflow::NodeDef* node,
                         absl::FunctionRef<void(tensorflow::NameAttrList*)> visitor);

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_LIBRARY_H_
