// Defines the module hvd_sparse._native. It keeps no tensor beyond a call.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "horovod/idling.h"
#include "horovod/link.h"
#include "horovod/shutdown.h"
#include "op/bucket.h"
#include "op/local_transport.h"
#include "op/update.h"
#include "python/arrays.h"
#include "python/coder.h"
#include "python/heartbeat.h"
#include "python/matrix.h"
#include "python/signals.h"

namespace hvd_sparse {
namespace {

// A wrapper that Python holds in place of the object itself. nanobind's own shared pointers keep a
// Python object alive, so Horovod's thread would need the GIL to drop one.
template <typename T>
struct Box {
  std::shared_ptr<T> object;
};

template <Residual& (Bucket::*kResidual)()>
nb::ndarray<nb::numpy, float> view_residual(const Box<Bucket>& bucket) {
  Residual& values = ((*bucket.object).*kResidual)();
  return {values.data(), {values.size()}, nb::find(&bucket)};
}

void bind_machine(nb::module_& module) {
  nb::enum_<Isa>(module, "Isa").value("scalar", Isa::kScalar).value("avx2", Isa::kAvx2);
  module.def("cpu_supports", cpu_supports);
  nb::class_<Threads>(module, "Threads")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("limit", &Threads::limit);
}

void bind_transports(nb::module_& module) {
  const nb::class_<Box<Transport>> transport(module, "Transport");
  module.def("link_to_horovod", [](const std::string& library, int set, int rank, int size) {
    return Box<Transport>{link_to_horovod(library, set, rank, size)};
  });
  module.def("install_idling", idling::install);
  module.def("set_script_is_waiting", idling::set_script_is_waiting);
  module.def("skip_exit_handlers", skip_exit_handlers);
  module.def("make_local_transports", [](int size) {
    std::vector<Box<Transport>> boxes;
    for (auto& local : make_local_transports(size)) boxes.push_back({std::move(local)});
    return boxes;
  });
}

void bind_outcome(nb::module_& module) {
  nb::enum_<State>(module, "State")
      .value("pending", State::kPending)
      .value("complete", State::kComplete)
      .value("failed", State::kFailed)
      .value("rejected", State::kRejected)
      .value("joined", State::kJoined)
      .value("disagreed", State::kDisagreed);
  using Self = const Box<Outcome>&;
  nb::class_<Box<Outcome>>(module, "Outcome")
      .def_prop_ro("state", [](Self self) { return self.object->wait(0); })
      .def_prop_ro("phase", [](Self self) { return self.object->phase(); })
      .def_prop_ro("detail", [](Self self) { return self.object->detail(); })
      .def_prop_ro("introductions", [](Self self) { return self.object->introductions(); })
      .def_prop_ro("settled_at", [](Self self) { return self.object->settled_at(); })
      .def("wait", [](Self self, double seconds) {
        return without_gil([&] { return self.object->wait(seconds); });
      });
}

void make_bucket(Box<Bucket>* self, const Box<Transport>& transport, const std::string& name,
                 const std::vector<SegmentFields>& fields, const Route& route,
                 std::uint32_t fingerprint, Isa isa) {
  new (self) Box<Bucket>{std::make_shared<Bucket>(transport.object, name, segments_of(fields),
                                                  route, fingerprint, isa)};
}

Box<Outcome> start(const Box<Bucket>& self, const std::vector<Array>& inputs,
                   const std::vector<Floats>& momenta, std::uint32_t step,
                   const std::optional<Introduction>& introduction, const Threads& threads) {
  const auto views = views_of(self.object->segments(), inputs, &momenta);
  return {without_gil([&] { return self.object->start(views, step, introduction, threads); })};
}

bool write_result(const Box<Bucket>& self, const std::vector<Array>& outputs, float scale,
                  const Threads& threads) {
  const auto views = views_of(self.object->segments(), outputs);
  return without_gil([&] { return self.object->write(views, scale, threads); });
}

// Checks and unpacks `arrays`: the weights, and then as many moments as the optimizer keeps.
Update update_of(const UpdateRule& rule, const std::vector<Floats>& arrays, std::int64_t values) {
  std::array<float*, 3> data{};
  if (arrays.empty() || arrays.size() > data.size()) {
    throw std::invalid_argument("the weights, and up to two moments");
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (static_cast<std::int64_t>(arrays[i].size()) != values) {
      throw std::invalid_argument("a tensor's length differs from its gradient's");
    }
    data[i] = arrays[i].data();
  }
  return {rule, data[0], data[1], data[2]};
}

void update_from(const Floats& gradient, const UpdateRule& rule, const std::vector<Floats>& arrays,
                 Isa isa, const Threads& threads) {
  const auto values = static_cast<std::int64_t>(gradient.size());
  const Update update = update_of(rule, arrays, values);
  without_gil([&] {
    threads.for_chunks(0, ceil_div(values, std::int64_t{kChunkValues}), [&](auto begin, auto end) {
      for (auto start = begin * kChunkValues; start < end * kChunkValues; start += kChunkValues) {
        const auto count = static_cast<int>(std::min<std::int64_t>(kChunkValues, values - start));
        apply_update(update, start, gradient.data() + start, count, isa);
      }
    });
    return true;
  });
}

void bind_update(nb::module_& module) {
  nb::class_<UpdateRule>(module, "UpdateRule")
      .def(nb::init<float, float, float, float, float, float, float, float, bool>());
  module.def("update_from", update_from, nb::arg("gradient").noconvert(), nb::arg("rule"),
             nb::arg("arrays").noconvert(), nb::arg("isa"), nb::arg("threads"));
}

void bind_bucket(nb::module_& module) {
  nb::class_<Introduction>(module, "Introduction")
      .def(nb::init<std::string, bool>())
      .def_ro("line", &Introduction::line)
      .def_ro("is_new", &Introduction::is_new);
  nb::class_<Route>(module, "Route")
      .def(nb::init<int, std::vector<int>, std::vector<int>, std::vector<std::int64_t>>());
  // Forbid implicit conversion, because the result would be written to a temporary copy.
  nb::class_<Box<Bucket>>(module, "Bucket")
      .def("__init__", make_bucket)
      .def("start", start, nb::arg("inputs").noconvert(), nb::arg("momenta").noconvert(),
           nb::arg("step"), nb::arg("introduction").none(), nb::arg("threads"))
      .def("collect", [](const Box<Bucket>& self,
                         bool makes_room) { return self.object->collect(makes_room); })
      .def("write", write_result, nb::arg("outputs").noconvert(), nb::arg("scale"),
           nb::arg("threads"))
      .def("sender_residual", view_residual<&Bucket::sender_residual>)
      .def("owner_residual", view_residual<&Bucket::owner_residual>);
}

}  // namespace
}  // namespace hvd_sparse

NB_MODULE(_native, module) {
  // At exit, nanobind would report the objects in a script's globals as leaks, which they are not.
  nanobind::set_leak_warnings(false);
  module.attr("WIRE_VERSION") = hvd_sparse::kWireVersion;
  module.attr("MAX_RANKS") = hvd_sparse::kMaxRanks;
  hvd_sparse::bind_machine(module);
  hvd_sparse::bind_transports(module);
  hvd_sparse::bind_outcome(module);
  hvd_sparse::bind_update(module);
  hvd_sparse::bind_bucket(module);
  hvd_sparse::bind_coder(module);
  hvd_sparse::bind_matrix(module);
  hvd_sparse::bind_signals(module);
  hvd_sparse::bind_heartbeat(module);
}
