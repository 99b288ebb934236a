// Looks up Horovod's enqueue functions at run time, and builds a transport on them.
#include "horovod/link.h"

#include <dlfcn.h>

#include <stdexcept>
#include <utility>

#include "horovod/adapters.h"
#include "horovod/idling.h"

namespace hvd_sparse {
namespace {

namespace abi = horovod_abi;

template <typename Function>
void resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) throw std::runtime_error(std::string("Horovod lacks ") + symbol);
}

bool ask(void* library, const char* symbol) {
  bool (*question)() = nullptr;
  resolve(library, symbol, question);
  return question();
}

abi::TensorPtr as_tensor(BufferPtr buffer, abi::Element element = abi::Element::kByte) {
  return std::make_shared<abi::BufferTensor>(std::move(buffer), element);
}

// A transport over one Horovod process set. It prefixes names as Horovod's torch binding does, so
// that they match those of the Python schedule.
template <typename Event>
class HorovodTransport final : public Transport {
 public:
  HorovodTransport(void* library, int process_set, int rank, int size)
      : Transport(rank, size), process_set_(process_set) {
    resolve(library, "horovod_is_initialized", is_initialized_);
    resolve(library, abi::kAlltoallSymbol, enqueue_.alltoall);
    resolve(library, abi::kAllgatherSymbol, enqueue_.allgather);
    resolve(library, abi::kAllreduceSymbol, enqueue_.allreduce);
  }

  void alltoall(const std::string& name, BufferPtr sent,
                const std::vector<std::int32_t>& split_bytes, BufferPtr received,
                Done done) override {
    const auto splits = std::make_shared<Buffer>(std::int64_t{4} * size());
    std::memcpy(splits->data(), split_bytes.data(), splits->size());
    submit(done, [&](Callback callback) {
      return enqueue_.alltoall(context(received), as_tensor(sent),
                               as_tensor(splits, abi::Element::kInt32), {}, "alltoall." + name,
                               abi::kHostDevice, std::move(callback), process_set_);
    });
  }

  void allgather(const std::string& name, BufferPtr sent, BufferPtr received, Done done) override {
    submit(done, [&](Callback callback) {
      return enqueue_.allgather(context(received), as_tensor(sent), {}, "allgather." + name,
                                abi::kHostDevice, std::move(callback), process_set_);
    });
  }

  void sum_int(const std::string& name, BufferPtr value, Done done) override {
    const abi::TensorPtr tensor = as_tensor(value, abi::Element::kInt64);
    submit(done, [&](Callback callback) {
      return enqueue_.allreduce(context(value), tensor, tensor, {}, "allreduce." + name,
                                abi::kHostDevice, std::move(callback), abi::Reduction::kSum, 1.0,
                                1.0, process_set_);
    });
  }

 private:
  using Status = abi::Status<Event>;
  using Callback = typename abi::Enqueue<Event>::Callback;

  static std::shared_ptr<abi::Context<Event>> context(const BufferPtr& received) {
    return std::make_shared<abi::BufferContext<Event>>(received);
  }

  template <typename Enqueue>
  void submit(const Done& done, Enqueue enqueue) {
    // Horovod does not check its own state. An enqueue would crash before init, and never call back
    // after shutdown.
    if (is_initialized_() == 0) {
      done("Horovod is not initialized");
      return;
    }
    idling::op_begins();
    const auto report = [done](const Status& status) {
      done(status.code == abi::Code::kOk ? nullptr : status.reason.c_str());
      idling::op_ends();
    };
    const Status refusal = enqueue(report);
    if (refusal.code != abi::Code::kOk) report(refusal);
  }

  int process_set_;
  int (*is_initialized_)() = nullptr;
  abi::Enqueue<Event> enqueue_{};
};

}  // namespace

std::shared_ptr<Transport> link_to_horovod(const std::string& library, int process_set, int rank,
                                           int size) {
#if !defined(__GLIBCXX__) || !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
  throw std::runtime_error("hvd_sparse was not compiled for libstdc++'s C++11 ABI");
#endif
  // The handle is never closed, because the transport calls into the library.
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) throw std::runtime_error(library + " is not loaded");
  if (ask(handle, "horovod_cuda_built") || ask(handle, "horovod_rocm_built")) {
    return std::make_shared<HorovodTransport<abi::GpuEvent>>(handle, process_set, rank, size);
  }
  return std::make_shared<HorovodTransport<abi::HostEvent>>(handle, process_set, rank, size);
}

}  // namespace hvd_sparse
