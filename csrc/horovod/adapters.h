// Wraps our buffers in the interfaces through which Horovod reads and allocates memory.
#pragma once

#include <memory>
#include <utility>

#include "horovod/abi.h"
#include "op/buffer.h"

namespace hvd_sparse::horovod_abi {

constexpr std::int64_t element_bytes(Element element) {
  if (element == Element::kInt64) return 8;
  return element == Element::kInt32 ? 4 : 1;
}

// A buffer of ours, as a tensor that Horovod can read.
class BufferTensor final : public Tensor {
 public:
  BufferTensor(BufferPtr buffer, Element element)
      : buffer_(std::move(buffer)),
        data_(buffer_->data()),
        bytes_(buffer_->size()),
        element_(element) {}

  [[nodiscard]] Element element() const override { return element_; }
  [[nodiscard]] Shape shape() const override { return {{bytes_ / element_bytes(element_)}}; }
  [[nodiscard]] const void* data() const override { return data_; }
  [[nodiscard]] std::int64_t bytes() const override { return bytes_; }

 private:
  BufferPtr buffer_;
  // The address and size are copies, because Horovod may ask for them after the callback, when the
  // next allreduce already uses the buffer.
  const void* data_;
  std::int64_t bytes_;
  Element element_;
};

// A fusion buffer in host memory. Horovod keeps it for good, and uses it for torch's tensors too.
class HostFusionBuffer final : public FusionBuffer {
 public:
  explicit HostFusionBuffer(std::int64_t bytes) : buffer_(bytes) {}
  [[nodiscard]] const void* data(std::shared_ptr<void> /*context*/) const override {
    return buffer_.data();
  }

 private:
  Buffer buffer_;
};

// The context of one collective, which gives Horovod `received` as its output.
template <typename Event>
class BufferContext final : public Context<Event> {
 public:
  using Result = Status<Event>;

  explicit BufferContext(BufferPtr received) : received_(std::move(received)) {}

  Result allocate_fusion(std::int64_t bytes, std::shared_ptr<FusionBuffer>* buffer) override {
    return attempt([&] { *buffer = std::make_shared<HostFusionBuffer>(bytes); });
  }

  Result allocate_first_output(Shape shape, TensorPtr* output, void* event) override {
    return allocate_output(0, std::move(shape), output, event);
  }

  // Allocates an output. An alltoall's second output, the received splits, goes to a throwaway
  // buffer, because the message headers hold the same sizes.
  Result allocate_output(int index, Shape shape, TensorPtr* output, void* /*event*/) override {
    return attempt([&] {
      const Element element = index == 0 ? Element::kByte : Element::kInt32;
      std::int64_t bytes = element_bytes(element);
      for (const std::int64_t size : shape.sizes) bytes *= size;
      const BufferPtr buffer = index == 0 ? received_ : std::make_shared<Buffer>();
      buffer->resize(bytes);
      *output = std::make_shared<BufferTensor>(buffer, element);
    });
  }

  // Always fails. Horovod asks for zeros only from the context of join().
  Result allocate_zeros(std::int64_t /*count*/, Element /*element*/,
                        TensorPtr* /*output*/) override {
    return {{}, Code::kUnknownError, "not for join()"};
  }

  [[nodiscard]] Framework framework() const override { return Framework::kTorch; }

 private:
  template <typename Allocate>
  static Result attempt(Allocate allocate) {
    try {
      allocate();
      return {};
    } catch (const std::bad_alloc&) {
      return {{}, Code::kUnknownError, "out of memory"};
    }
  }

  BufferPtr received_;
};

}  // namespace hvd_sparse::horovod_abi
