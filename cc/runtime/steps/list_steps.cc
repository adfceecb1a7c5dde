// Reads and updates of TensorLists, which stay TensorFlow's own type throughout.
//
// An update happens in place unless the list is shared.
#include "cc/runtime/list_rows.h"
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

// Moves or copies the list from `in` to `out`. Returns its items, or null if memory is short.
std::vector<Tensor>* TakeItems(Frame& frame, const TensorList& list, const Input& in, Value& out) {
  if (list.RefCountIsOne() && frame.TakeOver(in, out) != nullptr) {
    return &const_cast<TensorList&>(list).tensors();
  }
  Variant* copy = frame.Allocate<Variant>(out, Shape());
  if (copy == nullptr) return nullptr;
  *copy = list.Copy();
  return &copy->get<TensorList>()->tensors();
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

// Such a value shares memory that is held anyway, so a copy of it would only add to that.
bool IsBorrowed(const Wire& wire) {
  if (wire.is_invariant) return true;
  const Node* producer = wire.producer;
  return producer != nullptr &&
         (producer->op == "TensorListGetItem" || producer->op == "TensorListPopBack");
}

std::unique_ptr<Step> MakeSetItem(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), index = InputOf(node, binder, 1),
                   item = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   is_borrowed = IsBorrowed(*node.inputs[2]),
                   may_grow = node.bool_attr("resize_if_index_out_of_bounds")](Frame& frame) {
    const TensorList* list = ListIn(*in, item->dtype());
    if (list == nullptr || index->rank() != 0 || !Admits(*list, *item)) return false;
    const size_t position = index->index();
    if (position >= list->tensors().size() + may_grow) return false;
    std::optional<Tensor> tensor = is_borrowed && item->holds_buffer()
                                       ? std::nullopt
                                       : CopyToRow(list->tensors(), position, *item, frame);
    if (!tensor && !frame.Export(*item, tensor.emplace())) return false;
    std::vector<Tensor>* items = TakeItems(frame, *list, in, *out);
    if (items == nullptr) return false;
    if (position == items->size()) items->emplace_back();
    frame.Recycle((*items)[position]);
    (*items)[position] = *std::move(tensor);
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

std::unique_ptr<Step> MakeStackOrUnstack(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), element_shape = InputOf(node, binder, 1),
                   out = OutputOf(node, binder), stacks = node.op == "TensorListStack",
                   count = node.int_attr("num_elements")](Frame& frame) {
    Tensor tensor, shape;
    if (!frame.Export(*in, tensor) || !frame.Export(*element_shape, shape)) return false;
    const std::optional<Tensor> result =
        stacks ? StackList(tensor, shape, out->dtype(), count, frame.context())
               : UnstackTensor(tensor, shape, frame.context());
    if (result) frame.Import(*result, *out);
    return result.has_value();
  });
}

const bool registered =
    RegisterStep({"TensorListStack", "TensorListFromTensor"}, MakeStackOrUnstack) &&
    RegisterStep({"TensorListGetItem"}, MakeGetItem) &&
    RegisterStep({"TensorListSetItem"}, MakeSetItem) &&
    RegisterStep({"TensorListPushBack"}, MakePushBack) &&
    RegisterStep({"TensorListPopBack"}, MakePopBack) &&
    RegisterStep({"TensorListLength"}, MakeLength);

}  // namespace
}  // namespace sluice
