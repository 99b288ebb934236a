// Converts Python's arguments to the types of csrc/op. Tensors come as DLPack capsules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <vector>

#include "op/coder.h"

namespace hvd_sparse {

namespace nb = nanobind;

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using SegmentFields = std::tuple<std::int64_t, std::uint8_t, Parameter, float, float>;

inline std::vector<Segment> segments_of(const std::vector<SegmentFields>& fields) {
  std::vector<Segment> segments;
  segments.reserve(fields.size());
  for (const auto& [values, id, parameter, decay, masked_momentum] : fields) {
    segments.push_back({values, {static_cast<CodecId>(id), parameter}, decay, masked_momentum});
  }
  return segments;
}

inline ElementType element_type(const Array& array) {
  const auto type = array.dtype();
  const auto is = [&](nb::dlpack::dtype_code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits && type.lanes == 1;
  };
  if (is(nb::dlpack::dtype_code::Float, 32)) return ElementType::kFloat32;
  if (is(nb::dlpack::dtype_code::Float, 16)) return ElementType::kFloat16;
  if (is(nb::dlpack::dtype_code::Float, 64)) return ElementType::kFloat64;
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return ElementType::kBfloat16;
  throw nb::type_error("expected float32, float16, bfloat16 or float64");
}

// Returns a view of each array, after checking it against its segment. Inputs come with `momenta`,
// which has a buffer for each segment with a masked momentum, in the segments' order.
inline std::vector<TensorView> views_of(const std::vector<Segment>& segments,
                                        const std::vector<Array>& arrays,
                                        const std::vector<Floats>* momenta = nullptr) {
  if (arrays.size() != segments.size()) throw std::invalid_argument("one tensor for each segment");
  std::vector<TensorView> views;
  std::size_t used = 0;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto values = static_cast<std::size_t>(segments[i].values);
    if (arrays[i].size() != values) {
      throw std::invalid_argument("a tensor's length differs from its segment's");
    }
    views.push_back({arrays[i].data(), element_type(arrays[i])});
    if (momenta == nullptr || segments[i].masked_momentum == 0) continue;
    if (used == momenta->size() || (*momenta)[used].size() != values) {
      throw std::invalid_argument("a momentum is missing, or differs from its segment in length");
    }
    if (values > 0) views[i].momentum = (*momenta)[used].data();
    ++used;
  }
  return views;
}

// Runs `work` with the GIL released, and returns its result.
//
// This is not a scope guard, because a daemon thread may still be here when the interpreter ends.
// Taking the GIL back then ends the thread by unwinding, which in a destructor aborts the process.
template <typename Work>
auto without_gil(Work work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  decltype(work()) result{};
  try {
    result = work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
  return result;
}

}  // namespace hvd_sparse
