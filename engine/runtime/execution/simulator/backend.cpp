// Registers a backend named CoreMLBackend in ExecuTorch's runtime, and forwards its calls to Python (backend.py).
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/log.h>

#include <algorithm>
#include <cstdint>

using namespace executorch::runtime;

constexpr int kMaxRank = 16;

// These two structs are declared again in backend.py.
struct TensorView {
  void* data;
  int32_t dtype, rank, sizes[kMaxRank], strides[kMaxRank];
};

// `load` returns a handle and `run` returns 1. Both return 0 on failure.
struct Callbacks {
  intptr_t (*load)(const void* bytes, size_t size, const NamedDataMap* named_data);
  int (*run)(intptr_t handle, EValue** args, size_t count);
  void (*unload)(intptr_t handle);
};

namespace {
struct SimulatedBackend final : BackendInterface {
  // Null once Python has begun to shut down. The runtime may still destroy methods after that.
  const Callbacks* python = nullptr;

  bool is_available() const override { return python != nullptr; }

  Result<DelegateHandle*> init(BackendInitContext& context, FreeableBuffer* bytes, ArrayRef<CompileSpec>) const override {
    intptr_t handle = python ? python->load(bytes->data(), bytes->size(), context.get_named_data_map()) : 0;
    if (handle == 0) return Error::InvalidProgram;
    bytes->Free();
    return reinterpret_cast<DelegateHandle*>(handle);
  }

  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> args) const override {
    bool ran = python && python->run(reinterpret_cast<intptr_t>(handle), args.data(), args.size());
    return ran ? Error::Ok : Error::Internal;
  }

  void destroy(DelegateHandle* handle) const override {
    if (python) python->unload(reinterpret_cast<intptr_t>(handle));
  }
};

// Never deleted, since the registry has no way to remove a backend.
SimulatedBackend* const backend = new SimulatedBackend;
}  // namespace

extern "C" {

bool install(const Callbacks* callbacks) {
  backend->python = callbacks;
  return register_backend({"CoreMLBackend", backend}) == Error::Ok;
}

void disconnect() { backend->python = nullptr; }

// The Python bindings quote the runtime's log in the exception that they raise.
void log_error(const char* message) { ET_LOG(Error, "%s", message); }

bool view_tensor(EValue* value, TensorView* view) {
  if (!value->isTensor() || value->toTensor().dim() > kMaxRank) return false;
  auto& tensor = value->toTensor();
  view->data = tensor.mutable_data_ptr();
  view->dtype = static_cast<int32_t>(tensor.scalar_type());
  view->rank = static_cast<int32_t>(tensor.dim());
  std::copy(tensor.sizes().begin(), tensor.sizes().end(), view->sizes);
  std::copy(tensor.strides().begin(), tensor.strides().end(), view->strides);
  return true;
}

bool resize(EValue* value, const int32_t* sizes, size_t rank) {
  return resize_tensor(value->toTensor(), {sizes, rank}) == Error::Ok;
}

// Passes the bytes to `receive`, since they are freed on return.
bool read_named_data(const NamedDataMap* named_data, const char* key, void (*receive)(const void*, size_t)) {
  if (named_data == nullptr) return false;
  auto bytes = named_data->get_data(key);
  if (bytes.ok()) receive(bytes->data(), bytes->size());
  return bytes.ok();
}
}
