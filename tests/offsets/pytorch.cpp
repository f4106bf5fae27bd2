// Prints where PyTorch's own headers put what src/tracer/annotate/pytorch reads.
// Most of it is private, so this is compiled with -fno-access-control.

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/TensorImpl.h>

#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include <cstdio>

#define PRINT(name, value) std::printf(name " %zu\n", static_cast<size_t>(value))

using at::RecordFunction;
using at::RecordFunctionCallback;
using c10::TensorImpl;
using torch::autograd::Node;

// A bit-field has no offset, so its place shows in a tensor in which nothing else is set.
static void print_sizes_policy() {
  alignas(TensorImpl) static unsigned char bytes[sizeof(TensorImpl)];
  reinterpret_cast<TensorImpl *>(bytes)->sizes_strides_policy_ =
      static_cast<uint8_t>(TensorImpl::SizesStridesPolicy::CustomSizes);
  const auto *set = std::find_if(bytes, std::end(bytes), [](auto byte) { return byte != 0; });
  PRINT("sizes_policy", set - bytes);
  PRINT("has_custom_sizes", *set);
}

int main() {
  PRINT("scope", offsetof(RecordFunction, step_callbacks_.scope_));
  PRINT("inputs", offsetof(RecordFunction, inputs_));
  PRINT("operator_scope", at::RecordScope::FUNCTION);
  PRINT("record_function_scope", at::RecordScope::USER_SCOPE);
  PRINT("callback_size", sizeof(RecordFunctionCallback));
  PRINT("callback_end", offsetof(RecordFunctionCallback, end_));
  PRINT("callback_probability", offsetof(RecordFunctionCallback, sampling_prob_));
  PRINT("callback_scopes", offsetof(RecordFunctionCallback, scopes_));
  PRINT("callback_needs_inputs", offsetof(RecordFunctionCallback, needs_inputs_));
  PRINT("input_size", sizeof(c10::IValue));
  PRINT("input_tag", offsetof(c10::IValue, tag));
  PRINT("tensor_tag", c10::IValue::Tag::Tensor);
  PRINT("sizes", offsetof(TensorImpl, sizes_and_strides_.size_));
  PRINT("max_inline_sizes", C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE);
  PRINT("dtype", offsetof(TensorImpl, data_type_));
  print_sizes_policy();
  PRINT("node_sequence", offsetof(Node, sequence_nr_));
  PRINT("node_thread", offsetof(Node, thread_id_));
  PRINT("node_has_control_block", (std::is_base_of_v<std::enable_shared_from_this<Node>, Node>));
}
