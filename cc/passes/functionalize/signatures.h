// Fixes a function's signature for one set of attributes.
//
// The items of a list become arguments or results of their own, so the functions that call it by
// name must spell them differently.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_SIGNATURES_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_SIGNATURES_H_

#include <string>

#include "cc/passes/functionalize/stages.h"

namespace sluice::functionalize {

bool IsList(const tensorflow::OpDef::ArgDef& arg);

// `body` is `function` as read for `call`.
void Specialize(const Body& body, const tensorflow::NameAttrList& call,
                tensorflow::FunctionDef* function);

// By the name of a calling node: its function's signature before `Specialize`.
using ListSignatures = absl::flat_hash_map<std::string, const tensorflow::OpDef*>;

// `caller` names each tensor on its own, as the writer does.
void RenameListItems(const ListSignatures& calls, tensorflow::FunctionDef* caller);

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_SIGNATURES_H_
