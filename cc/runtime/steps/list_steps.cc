// Reads and updates of TensorLists, dense ones included.
//
// An update happens in place unless the list is shared.
#include "absl/algorithm/container.h"
#include "cc/runtime/dense_list.h"
#include "cc/runtime/list_rows.h"
#include "cc/runtime/steps/lambda_step.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace sluice {
namespace {

using tensorflow::PartialTensorShape;
using tensorflow::Tensor;
using tensorflow::TensorList;
using tensorflow::Variant;

// Up to here, a row takes less room than a tensor that refers to other memory.
constexpr int64_t kMaxBorrowedCopyBytes = 128;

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

DenseList* DenseListIn(const Value& value, DataType dtype) {
  DenseList* list = value.rank() == 0 ? DenseList::In(value) : nullptr;
  return list != nullptr && list->dtype() == dtype ? list : nullptr;
}

std::optional<PartialTensorShape> ElementShapeIn(const Value& value, Frame& frame) {
  Tensor tensor;
  return frame.Export(value, tensor) ? ReadElementShape(tensor) : std::nullopt;
}

bool Admits(const PartialTensorShape& shape, const Shape& item) {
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
    if (index->rank() != 0) return false;
    if (const DenseList* dense = DenseListIn(*in, out->dtype())) {
      return dense->Get(index->index(), frame, *out);
    }
    const TensorList* list = ListIn(*in, out->dtype());
    if (list == nullptr) return false;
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

// Makes `out` a dense list with its first item.
bool StartDenseList(const PartialTensorShape& element_shape, int64_t length, int64_t position,
                    const Value& item, Frame& frame, Value& out) {
  if (!DenseList::Suits(length, position, item) || !Admits(element_shape, item.shape())) {
    return false;
  }
  DenseList* list = DenseList::Make(item.dtype(), element_shape, length, frame, out);
  return list != nullptr && list->Set(position, item, frame);
}

bool IsBlank(const TensorList& list, size_t position) {
  const auto is_unset = [](const Tensor& item) { return item.dtype() == tensorflow::DT_INVALID; };
  return list.max_num_elements == -1 && position < list.tensors().size() &&
         (position == 0 || position + 1 == list.tensors().size()) &&
         is_unset(list.tensors()[position]) && absl::c_all_of(list.tensors(), is_unset);
}

std::unique_ptr<Step> MakeSetItem(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), index = InputOf(node, binder, 1),
                   item = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   is_borrowed = IsBorrowed(*node.inputs[2]),
                   may_grow = node.bool_attr("resize_if_index_out_of_bounds")](Frame& frame) {
    if (index->rank() != 0) return false;
    const size_t position = index->index();
    const bool may_start = !may_grow && !(is_borrowed && item->bytes() > kMaxBorrowedCopyBytes);
    if (DenseList* dense = DenseListIn(*in, item->dtype())) {
      if (dense->is_blank()) {
        return may_start && StartDenseList(dense->element_shape(), dense->length(), position, *item,
                                           frame, *out);
      }
      return in.is_expiring() && in->is_only_owner() && dense->CanSet(position, *item) &&
             frame.TakeOver(in, *out) != nullptr && dense->Set(position, *item, frame);
    }
    const TensorList* list = ListIn(*in, item->dtype());
    if (list == nullptr || !Admits(list->element_shape, item->shape())) return false;
    if (may_start && IsBlank(*list, position) &&
        StartDenseList(list->element_shape, list->tensors().size(), position, *item, frame, *out)) {
      return true;
    }
    if (position >= list->tensors().size() + may_grow) return false;
    Tensor tensor;
    if (!frame.Export(*item, tensor)) return false;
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
    if (list == nullptr || !Admits(list->element_shape, item->shape()) ||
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
    const DenseList* dense = in->rank() == 0 ? DenseList::In(*in) : nullptr;
    if (list == nullptr && dense == nullptr) return false;
    out->set_scalar<int32_t>(list != nullptr ? list->tensors().size() : dense->length());
    return true;
  });
}

std::unique_ptr<Step> MakeReserve(const Node& node, Binder& binder) {
  return StepFrom([element_shape = InputOf(node, binder, 0), length = InputOf(node, binder, 1),
                   out = OutputOf(node, binder),
                   dtype = node.type_attr("element_dtype")](Frame& frame) {
    const std::optional<PartialTensorShape> shape = ElementShapeIn(*element_shape, frame);
    return shape && length->rank() == 0 && length->index() > 0 &&
           DenseList::Make(dtype, *shape, length->index(), frame, *out) != nullptr;
  });
}

std::unique_ptr<Step> MakeUnstack(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), element_shape = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    const std::optional<PartialTensorShape> shape = ElementShapeIn(*element_shape, frame);
    return shape && in->rank() > 0 && in->size() > 0 &&
           Admits(*shape, in->shape().WithoutAxis(0)) &&
           DenseList::Unstack(*in, *shape, frame, *out);
  });
}

std::unique_ptr<Step> MakeStack(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), element_shape = InputOf(node, binder, 1),
                   out = OutputOf(node, binder),
                   count = node.int_attr("num_elements")](Frame& frame) {
    if (const DenseList* dense = DenseListIn(*in, out->dtype())) {
      const std::optional<PartialTensorShape> shape = ElementShapeIn(*element_shape, frame);
      const Value* rows = dense->stacked();
      const bool fits = shape && rows != nullptr && (count == -1 || count == dense->length()) &&
                        Admits(*shape, rows->shape().WithoutAxis(0));
      if (fits) frame.Share(*rows, *out);
      return fits;
    }
    Tensor list, shape;
    if (!frame.Export(*in, list) || !frame.Export(*element_shape, shape)) return false;
    const std::optional<Tensor> result =
        StackList(list, shape, out->dtype(), count, frame.context());
    if (result) frame.Import(*result, *out);
    return result.has_value();
  });
}

const bool registered = RegisterStep({"TensorListReserve"}, MakeReserve) &&
                        RegisterStep({"TensorListFromTensor"}, MakeUnstack) &&
                        RegisterStep({"TensorListStack"}, MakeStack) &&
                        RegisterStep({"TensorListGetItem"}, MakeGetItem) &&
                        RegisterStep({"TensorListSetItem"}, MakeSetItem) &&
                        RegisterStep({"TensorListPushBack"}, MakePushBack) &&
                        RegisterStep({"TensorListPopBack"}, MakePopBack) &&
                        RegisterStep({"TensorListLength"}, MakeLength);

}  // namespace
}  // namespace sluice
