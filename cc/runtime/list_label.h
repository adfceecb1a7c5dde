// How a `TensorListStack` or `TensorListFromTensor` node asks for the kernel in list_rows.cc.
#ifndef SLUICE_CC_RUNTIME_LIST_LABEL_H_
#define SLUICE_CC_RUNTIME_LIST_LABEL_H_

namespace sluice {

inline constexpr char kKernelLabelAttr[] = "_kernel";
inline constexpr char kListKernelLabel[] = "sluice";

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_LIST_LABEL_H_
