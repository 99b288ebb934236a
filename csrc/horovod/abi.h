// Types laid out like those in Horovod 0.28.1's C++ interface, for which it installs no headers.
// Only the order and the types of members and virtual functions matter. A test compares them with
// that release's own headers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace hvd_sparse::horovod_abi {

// NOLINTBEGIN(performance-enum-size): Horovod's enums are ints
enum class Element : int { kByte = 0, kInt32 = 4, kInt64 = 5 };
enum class Reduction : int { kSum = 1 };
enum class Framework : int { kTorch = 1 };
enum class Code : int { kOk = 0, kUnknownError = 1 };
// NOLINTEND(performance-enum-size)
constexpr int kHostDevice = -1;

// Horovod's Event in a build without GPU support.
struct HostEvent {};

// Horovod's Event in a build for CUDA or ROCm.
struct GpuEvent {
  std::shared_ptr<void> event;
  std::uint64_t index = 0;
  void* stream = nullptr;
};

// Horovod's Status. It takes 40 bytes with HostEvent, and 72 with GpuEvent.
template <typename Event>
struct Status {
  Event event;
  Code code = Code::kOk;
  std::string reason;
};

// Horovod's TensorShape.
struct Shape {
  std::vector<std::int64_t> sizes;
};

// Horovod's ReadyEventList.
struct ReadyEvents {
  std::vector<std::shared_ptr<void>> events;
};

// Horovod's Tensor, through which it reads a collective's data.
class Tensor {
 public:
  [[nodiscard]] virtual Element element() const = 0;
  [[nodiscard]] virtual Shape shape() const = 0;
  [[nodiscard]] virtual const void* data() const = 0;
  [[nodiscard]] virtual std::int64_t bytes() const = 0;
  virtual ~Tensor() = default;
};

using TensorPtr = std::shared_ptr<Tensor>;

// Horovod's PersistentBuffer, in which it fuses small tensors.
class FusionBuffer {
 public:
  [[nodiscard]] virtual const void* data(std::shared_ptr<void> context) const = 0;
  virtual ~FusionBuffer() = default;
};

// Horovod's OpContext, through which it allocates outputs and fusion buffers.
template <typename Event>
class Context {
 public:
  using Result = Status<Event>;
  virtual Result allocate_fusion(std::int64_t bytes, std::shared_ptr<FusionBuffer>* buffer) = 0;
  virtual Result allocate_first_output(Shape shape, TensorPtr* output, void* event) = 0;
  virtual Result allocate_output(int index, Shape shape, TensorPtr* output, void* event) = 0;
  virtual Result allocate_zeros(std::int64_t count, Element element, TensorPtr* output) = 0;
  [[nodiscard]] virtual Framework framework() const = 0;
  virtual ~Context() = default;
};

// Pointers to Horovod's EnqueueTensor functions, which launch its collectives.
template <typename Event>
struct Enqueue {
  using Result = Status<Event>;
  using ContextPtr = std::shared_ptr<Context<Event>>;
  using Callback = std::function<void(const Result&)>;

  Result (*alltoall)(ContextPtr, TensorPtr sent, TensorPtr splits, ReadyEvents,
                     const std::string& name, int device, Callback, std::int32_t process_set);
  Result (*allgather)(ContextPtr, TensorPtr sent, ReadyEvents, const std::string& name, int device,
                      Callback, std::int32_t process_set);
  Result (*allreduce)(ContextPtr, TensorPtr sent, TensorPtr output, ReadyEvents, std::string name,
                      int device, Callback, Reduction, double prescale, double postscale,
                      std::int32_t process_set);
};

// The mangled names of those functions. They spell out every parameter's type and the string ABI,
// so the lookup fails on a Horovod that differs in either.
constexpr const char* kAlltoallSymbol =
    "_ZN7horovod6common21EnqueueTensorAlltoallESt10shared_ptrINS0_9OpContextEES1_INS0_6TensorEES5_"
    "NS0_14ReadyEventListERKNSt7__cxx1112basic_stringIcSt11char_"
    "traitsIcESaIcEEEiSt8functionIFvRKNS0_6StatusEEEi";
constexpr const char* kAllgatherSymbol =
    "_ZN7horovod6common22EnqueueTensorAllgatherESt10shared_ptrINS0_9OpContextEES1_INS0_"
    "6TensorEENS0_14ReadyEventListERKNSt7__cxx1112basic_stringIcSt11char_"
    "traitsIcESaIcEEEiSt8functionIFvRKNS0_6StatusEEEi";
constexpr const char* kAllreduceSymbol =
    "_ZN7horovod6common22EnqueueTensorAllreduceESt10shared_ptrINS0_9OpContextEES1_INS0_6TensorEES5_"
    "NS0_14ReadyEventListENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEiSt8functionIFvRKNS0_"
    "6StatusEEENS0_8ReduceOpEddi";

}  // namespace hvd_sparse::horovod_abi
