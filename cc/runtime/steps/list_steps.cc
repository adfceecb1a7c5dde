// Reads and updates of TensorLists, which stay TensorFlow's own type throughout.
//
// An update happens in place. If the list is shared, the step declines and the kernel copies it.
#include "cc/runtime/steps/lambda_step.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace sluice {
namespace {

using tensorflow::Tensor;
using tensorflow::TensorList;
using tensorflow::Variant;

const TensorList* ListIn(const Value& value) {
  return value.rank() == 0 ? value.data<Variant>()->get<TensorList>() : nullptr;
}

const TensorList* ListIn(const Value& value, DataType dtype) {
  const TensorList* list = ListIn(value);
  return list != nullptr && list->element_dtype == dtype ? list : nullptr;
}

// Moves the list from `in` to `out` and returns its items, or null if it is shared.
std::vector<Tensor>* TakeItems(Frame& frame, const TensorList& list, const Input& in, Value& out) {
  if (!list.RefCountIsOne() || frame.TakeOver(in, out) == nullptr) return nullptr;
  return &const_cast<TensorList&>(list).tensors();
}

bool Admits(const TensorList& list, const Value& item) {
  const tensorflow::PartialTensorShape& shape = list.element_shape;
  if (shape.unknown_rank()) return true;
  if (shape.dims() != item.rank()) return false;
  for (int axis = 0; axis < item.rank(); ++axis) {
    const int64_t extent = shape.dim_size(axis);
    if (extent >= 0 && extent != item.dim(axis)) return false;
  }
  return true;
}

std::unique_ptr<Step> MakeGetItem(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), index = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    const TensorList* list = ListIn(*in, out->dtype());
    if (list == nullptr || index->rank() != 0) return false;
    const size_t position = index->index();
    // An item that was never set has no dtype.
    if (position >= list->tensors().size() || list->tensors()[position].dtype() != out->dtype()) {
      return false;
    }
    frame.Import(list->tensors()[position], *out);
    return true;
  });
}

std::unique_ptr<Step> MakeSetItem(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), index = InputOf(node, binder, 1),
                   item = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   may_grow = node.bool_attr("resize_if_index_out_of_bounds")](Frame& frame) {
    const TensorList* list = ListIn(*in, item->dtype());
    if (list == nullptr || index->rank() != 0 || !Admits(*list, *item)) return false;
    const size_t position = index->index();
    Tensor tensor;
    if (position >= list->tensors().size() + may_grow || !frame.Export(*item, tensor)) return false;
    std::vector<Tensor>* items = TakeItems(frame, *list, in, *out);
    if (items == nullptr) return false;
    if (position == items->size()) items->emplace_back();
    frame.Recycle((*items)[position]);
    (*items)[position] = std::move(tensor);
    return true;
  });
}

std::unique_ptr<Step> MakePushBack(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), item = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    const TensorList* list = ListIn(*in, item->dtype());
    Tensor tensor;
    if (list == nullptr || !Admits(*list, *item) ||
        (list->max_num_elements != -1 &&
         static_cast<int64_t>(list->tensors().size()) >= list->max_num_elements) ||
        !frame.Export(*item, tensor)) {
      return false;
    }
    std::vector<Tensor>* items = TakeItems(frame, *list, in, *out);
    if (items == nullptr) return false;
    items->push_back(std::move(tensor));
    return true;
  });
}

std::unique_ptr<Step> MakePopBack(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), rest = OutputOf(node, binder, 0),
                   item = OutputOf(node, binder, 1)](Frame& frame) {
    const TensorList* list = ListIn(*in, item->dtype());
    if (list == nullptr || list->tensors().empty() ||
        list->tensors().back().dtype() != item->dtype()) {
      return false;
    }
    std::vector<Tensor>* items = TakeItems(frame, *list, in, *rest);
    if (items == nullptr) return false;
    frame.Import(items->back(), *item);
    frame.Recycle(items->back());
    items->pop_back();
    return true;
  });
}

std::unique_ptr<Step> MakeLength(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), out = OutputOf(node, binder)](Frame&) {
    const TensorList* list = ListIn(*in);
    if (list != nullptr) out->set_scalar<int32_t>(list->tensors().size());
    return list != nullptr;
  });
}

const bool registered = RegisterStep({"TensorListGetItem"}, MakeGetItem) &&
                        RegisterStep({"TensorListSetItem"}, MakeSetItem) &&
                        RegisterStep({"TensorListPushBack"}, MakePushBack) &&
                        RegisterStep({"TensorListPopBack"}, MakePopBack) &&
                        RegisterStep({"TensorListLength"}, MakeLength);

}  // namespace
}  // namespace sluice
