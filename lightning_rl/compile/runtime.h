// What stands above the C++ that Inductor writes for a graph: its tensors, and the functions that library.py calls.
// AOTInductor's runtime does the same job, but takes three seconds to compile and makes every tensor anew at each call.
#include <array>
#include <optional>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C"
#endif

using namespace torch::aot_inductor;

// One live copy of a graph. It has no branches, so every call asks for the same views in the same order.
struct Binding {
  std::vector<RAIIAtenTensorHandle> tensors, views;
  size_t next_view = 0;
  std::string error;
};

static AtenTensorHandle new_handle(AtenTensorHandle tensor) {
  AtenTensorHandle handle;
  aoti_torch_new_tensor_handle(tensor, &handle);
  return handle;
}

// A tensor that outlives the call, with the methods that Inductor's code expects of one that does not.
struct Kept {
  Binding* binding;
  AtenTensorHandle handle;

  operator AtenTensorHandle() const { return handle; }
  AtenTensorHandle get() const { return handle; }
  AOTI_NOINLINE void* data_ptr() const { return get_data_ptr_wrapper(handle); }
  AtenTensorHandle release() const { return new_handle(handle); }
  void reset() const {}
};

static Kept kept(Binding& binding, size_t place) { return {&binding, binding.tensors[place]}; }

static Kept wrap_with_raii_handle_if_needed(Kept tensor) { return tensor; }

AOTI_NOINLINE static Kept reinterpret_tensor_wrapper(
    Kept base, int64_t dimensions, const int64_t* sizes, const int64_t* strides, int64_t offset) {
  Binding& binding = *base.binding;
  if (binding.next_view == binding.views.size()) {
    binding.views.emplace_back(reinterpret_tensor_wrapper(base.handle, dimensions, sizes, strides, offset));
  }
  return {&binding, binding.views[binding.next_view++]};
}

static void run_graph(Binding& binding);

EXPORT Binding* graph_open() { return new Binding; }

EXPORT void graph_close(Binding* binding) { delete binding; }

// A tensor is one pointer, which Python calls `_cdata`, and a handle is a tensor's address.
EXPORT void graph_bind(Binding* binding, void** tensors, size_t count) {
  binding->views.clear();
  binding->tensors.clear();
  for (size_t place = 0; place < count; place++) {
    binding->tensors.emplace_back(new_handle(reinterpret_cast<AtenTensorHandle>(tensors + place)));
  }
}

// Returns what went wrong, or null.
EXPORT const char* graph_run(Binding* binding) {
  try {
    binding->next_view = 0;
    run_graph(*binding);
    return nullptr;
  } catch (const std::exception& error) {
    binding->error = error.what();
    return binding->error.c_str();
  }
}
