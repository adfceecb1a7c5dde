// The CPU kernel of SluiceXlaIf and SluiceXlaWhile, which compile themselves inside an ordinary
// graph, once for each set of input shapes and compile-time constants.
//
// Lists may cross the boundary. One that outgrows its room is enlarged and the node is run again,
// which is safe because variables are stored only after a complete run. For the same reason, a run
// that is cancelled changes nothing.
#include <list>

#include "cc/runtime/alarm.h"
#include "cc/xla/program.h"

namespace sluice::jit {
namespace {

constexpr int kMaxProgramsPerNode = 64;
constexpr int64_t kMinGrownCapacity = 16;
constexpr int64_t kGrowthFactor = 4;
// How far lists are enlarged when it is not known which of them lacked room.
constexpr int64_t kMaxGuessedCapacity = 1 << 16;

class SelfCompilingKernel : public tf::OpKernel {
 public:
  explicit SelfCompilingKernel(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES(construction, construction->function_library() != nullptr,
                absl::InternalError("No function library"));
    OP_REQUIRES_VALUE(
        node_, construction,
        Standalone::Create(def(), *construction->function_library()->GetFunctionLibraryDefinition(),
                           construction->device()->tensorflow_cpu_worker_threads()->num_threads));
  }

  void Compute(tf::OpKernelContext* context) override { OP_REQUIRES_OK(context, Run(context)); }

 private:
  absl::Status Run(tf::OpKernelContext* context) {
    std::vector<tf::Tensor> inputs;
    for (int i = 0; i < num_inputs(); ++i) inputs.push_back(context->input(i));
    const Alarm alarm(context);
    std::vector<HostValue> arguments(inputs.size());
    TF_ASSIGN_OR_RETURN(arguments.emplace_back(), PackTensor(alarm.flags(), HostValue::kTensor));
    TF_ASSIGN_OR_RETURN(LockedVariables variables,
                        LockedVariables::Acquire(*node_, context, inputs, arguments));
    std::vector<HostValue> results;
    while (true) {
      TF_RETURN_IF_ERROR(Pack(inputs, arguments));
      TF_ASSIGN_OR_RETURN(const std::shared_ptr<const Program> program, ProgramFor(arguments));
      TF_ASSIGN_OR_RETURN(results, program->Run(arguments, context));
      TF_RETURN_IF_ERROR(alarm.status());
      if (!node_->grows_lists || results[num_outputs()].buffers[0].scalar<int32_t>()() > 0) break;
      TF_RETURN_IF_ERROR(MakeRoom(inputs, arguments, results));
    }
    for (int i = 0; i < num_outputs(); ++i) {
      TF_ASSIGN_OR_RETURN(tf::Tensor output, UnpackOutput(*node_, i, results[i], inputs));
      context->set_output(i, std::move(output));
    }
    variables.Assign(results);
    return absl::OkStatus();
  }

  absl::Status Pack(absl::Span<const tf::Tensor> inputs, std::vector<HostValue>& arguments) {
    const absl::ReaderMutexLock lock(mutex_);
    for (int i = 0; i < inputs.size(); ++i) {
      if (inputs[i].dtype() == tf::DT_RESOURCE) continue;
      const auto room = room_.find(i);
      TF_ASSIGN_OR_RETURN(arguments[i], PackInput(*node_, i, inputs[i],
                                                  room == room_.end() ? nullptr : &room->second));
    }
    return absl::OkStatus();
  }

  absl::Status MakeRoom(absl::Span<const tf::Tensor> inputs, absl::Span<const HostValue> arguments,
                        absl::Span<const HostValue> results) {
    std::vector<int> overflowed, candidates;
    for (int i = 0; i < inputs.size(); ++i) {
      const tf::TensorList* list = AsList(inputs[i]);
      if (list == nullptr || list->max_num_elements >= 0) continue;
      const int64_t capacity = ListCapacity(arguments[i].shape);
      if (node_->is_loop && results[i].kind != HostValue::kList) continue;
      if (node_->is_loop && PackedLength(results[i]) > capacity) overflowed.push_back(i);
      if (capacity < kMaxGuessedCapacity) candidates.push_back(i);
    }
    if (overflowed.empty() && candidates.empty()) {
      return absl::InvalidArgumentError(
          "A list or TensorArray ran out of room under XLA. Give it a larger size, or the loop "
          "that fills it a larger `maximum_iterations`.");
    }
    const absl::MutexLock lock(mutex_);
    for (int i : overflowed.empty() ? candidates : overflowed) {
      const HostValue& latest = node_->is_loop ? results[i] : arguments[i];
      room_[i] = WithCapacity(latest, std::max({kMinGrownCapacity, PackedLength(latest),
                                                kGrowthFactor * ListCapacity(arguments[i].shape)}));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const Program>> ProgramFor(absl::Span<const HostValue> arguments) {
    const std::string key = KeyOf(*node_, arguments);
    const absl::MutexLock lock(mutex_);
    const auto found = absl::c_find_if(programs_, [&](auto& entry) { return entry.first == key; });
    if (found != programs_.end()) {
      programs_.splice(programs_.begin(), programs_, found);
      return found->second;
    }
    auto body = [this](Tracer& tracer, const Construct& construct,
                       Values inputs) -> absl::StatusOr<Values> {
      tracer.alarm = tracer.NewHiddenVariable(inputs.back().handle());
      inputs.pop_back();
      if (node_->grows_lists) {
        tracer.fuel = tracer.NewHiddenVariable(xla::ConstantR0<int32_t>(tracer.builder(), 1));
      }
      tracer.lowering.exact_list_lengths = absl::c_any_of(inputs, IsList);
      TF_ASSIGN_OR_RETURN(Values outputs, tracer.Lower(def(), construct, inputs));
      for (int i = 0; i < num_outputs(); ++i) {
        outputs[i] = OrFiller(outputs[i], output_type(i), tracer.builder());
      }
      if (tracer.fuel != nullptr) outputs.push_back(MakeValue(tracer.fuel->value(), tf::DT_INT32));
      return outputs;
    };
    TF_ASSIGN_OR_RETURN(std::shared_ptr<const Program> program,
                        Program::Compile(*node_, arguments, body));
    programs_.emplace_front(key, program);
    if (programs_.size() > kMaxProgramsPerNode) programs_.pop_back();
    return program;
  }

  std::shared_ptr<const Standalone> node_;
  absl::Mutex mutex_;
  // The most recently used first.
  std::list<std::pair<std::string, std::shared_ptr<const Program>>> programs_;
  // By input: the room that a growing list turned out to need.
  std::map<int, HostValue> room_;
};

REGISTER_KERNEL_BUILDER(Name("SluiceXlaIf").Device(tf::DEVICE_CPU), SelfCompilingKernel);
REGISTER_KERNEL_BUILDER(Name("SluiceXlaWhile").Device(tf::DEVICE_CPU), SelfCompilingKernel);

}  // namespace
}  // namespace sluice::jit
