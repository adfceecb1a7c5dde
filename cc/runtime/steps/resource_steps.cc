// Reads and small updates of variables, and table lookups, under the same locks as the kernels.
//
// A variable's buffer is updated in place only while nothing else refers to it, so a value that
// was read earlier never changes.
#include "cc/runtime/steps/lambda_step.h"
#include "tensorflow/core/framework/lookup_interface.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace sluice {
namespace {

using tensorflow::Tensor;
using tensorflow::Var;
using tensorflow::lookup::LookupInterface;

// Past this, the kernels' threads pay for themselves.
constexpr int64_t kMaxTouchedBytes = 128 << 10;

// Calls `function(frame, resource)` on what the node's first input refers to.
template <typename Resource, typename Function>
class ResourceStep final : public Step {
 public:
  ResourceStep(Input handle, Function function) : handle_(handle), function_(std::move(function)) {}

  bool Run(Frame& frame) override {
    if (handle_->size() != 1) return false;
    const auto& handle = *handle_->data<tensorflow::ResourceHandle>();
    // A handle that only names its resource is looked up each time, as that may be deleted.
    if (resource_ == nullptr || handle.resource().get() != resource_.get()) {
      if (!tensorflow::LookupResource(frame.context(), handle, &resource_).ok()) return false;
    }
    return function_(frame, *resource_);
  }

  void Finish(Frame&) override { resource_.reset(); }

 private:
  const Input handle_;
  Function function_;
  tensorflow::core::RefCountPtr<Resource> resource_;
};

template <typename Resource, typename Function>
std::unique_ptr<Step> StepOn(const Node& node, Binder& binder, Function function) {
  return std::make_unique<ResourceStep<Resource, Function>>(InputOf(node, binder, 0),
                                                            std::move(function));
}

bool Holds(Var& variable, DataType dtype) {
  return variable.is_initialized && variable.tensor()->dtype() == dtype;
}

std::unique_ptr<Step> MakeRead(const Node& node, Binder& binder) {
  return StepOn<Var>(node, binder, [out = OutputOf(node, binder)](Frame& frame, Var& variable) {
    const tensorflow::tf_shared_lock lock(*variable.mu());
    if (!Holds(variable, out->dtype())) return false;
    frame.Import(*variable.tensor(), *out);
    // Sparse updates write such a variable in place whoever shares it.
    if (!out->holds_buffer() || !variable.copy_on_read_mode.load()) return true;
    frame.Release(*out);
    return false;
  });
}

// The variable's elements, if they can be overwritten by as many of `value`.
void* Overwritable(Var& variable, const Value& value) {
  Tensor& tensor = *variable.tensor();
  if (!Holds(variable, value.dtype()) || value.bytes() > kMaxTouchedBytes ||
      tensor.dims() != value.rank() || !tensor.RefCountIsOne()) {
    return nullptr;
  }
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (tensor.dim_size(axis) != value.dim(axis)) return nullptr;
  }
  return tensor.data();
}

std::unique_ptr<Step> MakeAssign(const Node& node, Binder& binder) {
  const Input value = InputOf(node, binder, 1);
  if (!value->is_plain()) return nullptr;
  return StepOn<Var>(node, binder, [value](Frame&, Var& variable) {
    const tensorflow::mutex_lock lock(*variable.mu());
    void* elements = Overwritable(variable, *value);
    if (elements != nullptr) std::memcpy(elements, value->data(), value->bytes());
    return elements != nullptr;
  });
}

template <typename T>
std::unique_ptr<Step> MakeUpdateOf(const Node& node, Binder& binder) {
  return StepOn<Var>(node, binder,
                     [value = InputOf(node, binder, 1), adds = node.op == "AssignAddVariableOp"](
                         Frame&, Var& variable) {
                       const tensorflow::mutex_lock lock(*variable.mu());
                       T* elements = static_cast<T*>(Overwritable(variable, *value));
                       if (elements == nullptr) return false;
                       using Array = Eigen::Array<T, Eigen::Dynamic, 1>;
                       Eigen::Map<Array> target(elements, value->size());
                       const Eigen::Map<const Array> change(value->data<T>(), value->size());
                       adds ? target += change : target -= change;
                       return true;
                     });
}

std::unique_ptr<Step> MakeUpdate(const Node& node, Binder& binder) {
  return WithArithmeticType(node.inputs[1]->dtype, [&](auto number) {
    return MakeUpdateOf<decltype(number)>(node, binder);
  });
}

std::unique_ptr<Step> MakeGather(const Node& node, Binder& binder) {
  Value* out = OutputOf(node, binder);
  if (!out->is_plain() || node.int_attr("batch_dims") != 0) return nullptr;
  return StepOn<Var>(
      node, binder, [indices = InputOf(node, binder, 1), out](Frame& frame, Var& variable) {
        const tensorflow::tf_shared_lock lock(*variable.mu());
        const Tensor& table = *variable.tensor();
        if (!Holds(variable, out->dtype()) || table.dims() == 0 || table.NumElements() == 0) {
          return false;
        }
        const int64_t rows = table.dim_size(0);
        const int64_t row_bytes = table.NumElements() / rows * out->element_bytes();
        if (indices->size() > kMaxTouchedBytes / row_bytes) return false;
        Dims dims = indices->shape().dims();
        for (int axis = 1; axis < table.dims(); ++axis) dims.push_back(table.dim_size(axis));
        char* gathered = Shape::IsValid(dims) ? frame.Allocate(*out, Shape(dims)) : nullptr;
        if (gathered == nullptr) return false;
        for (int64_t i = 0; i < indices->size(); ++i) {
          const int64_t row = indices->index(i);
          if (row < 0 || row >= rows) return false;
          std::memcpy(gathered + i * row_bytes, static_cast<char*>(table.data()) + row * row_bytes,
                      row_bytes);
        }
        return true;
      });
}

std::unique_ptr<Step> MakeLookup(const Node& node, Binder& binder) {
  return StepOn<LookupInterface>(
      node, binder,
      [keys = InputOf(node, binder, 1), fallback = InputOf(node, binder, 2),
       out = OutputOf(node, binder)](Frame& frame, LookupInterface& table) {
        if (table.key_dtype() != keys->dtype() || table.value_dtype() != out->dtype() ||
            fallback->rank() != 0 || table.GetInitializableLookupTable() == nullptr) {
          return false;
        }
        // Such a table maps scalars to scalars and does not use the context.
        Tensor tensors[3];
        auto& [key_tensor, fallback_tensor, result] = tensors;
        const bool is_found =
            frame.Export(*keys, key_tensor) && frame.Export(*fallback, fallback_tensor) &&
            frame.Allocate(*out, keys->shape()) != nullptr && frame.Export(*out, result) &&
            table.Find(frame.context(), key_tensor, &result, fallback_tensor).ok();
        if (is_found) frame.Import(result, *out);
        for (Tensor& tensor : tensors) frame.Recycle(tensor);
        return is_found;
      });
}

const bool registered =
    RegisterStep({"ReadVariableOp"}, MakeRead) && RegisterStep({"AssignVariableOp"}, MakeAssign) &&
    RegisterStep({"AssignAddVariableOp", "AssignSubVariableOp"}, MakeUpdate) &&
    RegisterStep({"ResourceGather"}, MakeGather) && RegisterStep({"LookupTableFindV2"}, MakeLookup);

}  // namespace
}  // namespace sluice
