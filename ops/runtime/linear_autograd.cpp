// Autograd for operators that are linear in their first argument. The backward pass calls the
// adjoint operator: `resample_backward` for `resample`, and vice versa.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include <nopad/ops/runtime/linear_autograd.h>

namespace nopad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

variable_list to_tensor_list(const c10::IValue& value) {
  return value.isTensor() ? variable_list{value.toTensor()} : value.toTensorVector();
}

c10::IValue to_ivalue(const c10::Argument& argument, at::TensorList tensors) {
  if (argument.type()->kind() == c10::TypeKind::TensorType) return tensors.front();
  return tensors.vec();
}

c10::OperatorHandle find_adjoint(const std::string& name) {
  const std::string suffix = "_backward";
  const std::string adjoint =
      name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name + suffix;
  return c10::Dispatcher::singleton().findSchemaOrThrow(adjoint.c_str(), "");
}

struct LinearMapFunction : torch::autograd::Function<LinearMapFunction> {
  static variable_list forward(AutogradContext* context, at::TensorList input,
                               const c10::OperatorHandle* op, torch::jit::Stack* stack) {
    // Tensor arguments go through `save_for_backward`, which detects later in-place modification.
    variable_list saved_tensors;
    torch::jit::Stack other_arguments(stack->begin() + 1, stack->end());
    for (c10::IValue& argument : other_arguments) {
      saved_tensors.push_back(argument.isTensor() ? std::exchange(argument, {}).toTensor()
                                                  : at::Tensor());
    }
    context->save_for_backward(saved_tensors);
    context->saved_data["name"] = op->schema().name();
    context->saved_data["other_arguments"] = c10::ivalue::Tuple::create(std::move(other_arguments));

    stack->front() = to_ivalue(op->schema().arguments().front(), input);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op->callBoxed(stack);
    return to_tensor_list(stack->front());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const c10::OperatorHandle adjoint = find_adjoint(context->saved_data["name"].toStringRef());
    const auto& other_arguments = context->saved_data["other_arguments"].toTupleRef().elements();
    const variable_list saved_tensors = context->get_saved_variables();
    torch::jit::Stack stack{to_ivalue(adjoint.schema().arguments().front(), grad_output)};
    for (size_t i = 0; i < saved_tensors.size(); ++i) {
      stack.push_back(saved_tensors[i].defined() ? c10::IValue(saved_tensors[i])
                                                 : other_arguments[i]);
    }
    adjoint.callBoxed(stack);
    variable_list grad_input = to_tensor_list(stack.front());
    grad_input.resize(grad_input.size() + 2);  // `op` and `stack` have no gradient.
    return grad_input;
  }
};

void run_with_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t argument_count = op.schema().arguments().size();
  torch::jit::Stack arguments = torch::jit::pop(*stack, argument_count);
  const variable_list input = to_tensor_list(arguments.front());
  const variable_list output = LinearMapFunction::apply(at::TensorList(input), &op, &arguments);
  stack->push_back(to_ivalue(op.schema().returns().front(), output));
}

}  // namespace

torch::CppFunction make_linear_autograd() {
  return torch::CppFunction::makeFromBoxedFunction<&run_with_autograd>();
}

}  // namespace nopad
