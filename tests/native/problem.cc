#include "problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace proofs {
namespace {

constexpr float kScale = 0.25F;

Tensors zeros_like(const std::vector<Segment>& segments) {
  Tensors tensors;
  for (const Segment& segment : segments) tensors.emplace_back(segment.values);
  return tensors;
}

int node_of(int rank, const Nodes& nodes) {
  int node = 0;
  while (std::count(nodes[node].begin(), nodes[node].end(), rank) == 0) ++node;
  return node;
}

// Adds to `sums` what the codec delivers of `held`, which keeps the rest.
void pass_on(const Segment& segment, std::vector<float>& held, std::vector<float>& sums) {
  const CodecKernels codec = kernels_for(segment.codec, Isa::kScalar);
  const int count = static_cast<int>(held.size());
  std::vector<Byte> payload(codec.payload_bytes(segment.codec.parameter, count));
  codec.encode(segment.codec.parameter, held.data(), count, payload.data(), {});
  codec.decode_add(segment.codec.parameter, payload.data(), count, sums.data());
  for (float& value : held) value = codec.lossless ? 0 : value * segment.decay;
}

}  // namespace

const std::vector<Nodes>& topologies() {
  static const std::vector<Nodes> all = {
      {{0}},
      {{0}, {1}},
      {{0}, {1}, {2}},
      {{0}, {1}, {2}, {3}, {4}},
      {{0, 1}},
      {{0, 1}, {2, 3}},
      {{0, 3}, {1, 4}, {2, 5}},
      {{0, 2}, {1}},
      {{0, 3, 4}, {1, 2}},
      {{0, 4}, {1}, {2, 3}},
      {{0, 5, 6}, {1, 4}, {2, 3}},
  };
  return all;
}

int size_of(const Nodes& nodes) {
  int size = 0;
  for (const auto& node : nodes) size += static_cast<int>(node.size());
  return size;
}

std::vector<Segment> random_segments(Random& random, int long_values) {
  std::vector<Segment> segments;
  for (const auto& variants : catalogue()) {
    segments.push_back({1 + random.below(200), variants[random.below(variants.size())],
                        random.below(2) == 0 ? 1.0F : 0.5F});
  }
  if (long_values > 0) segments[random.below(segments.size())].values = long_values;
  segments.insert(segments.begin() + random.below(segments.size()), Segment{});
  return segments;
}

std::vector<TensorView> views_of(Tensors& tensors) {
  std::vector<TensorView> views;
  for (auto& tensor : tensors) views.push_back({tensor.data(), ElementType::kFloat32});
  return views;
}

bool finish(Bucket& bucket, const std::vector<TensorView>& outputs, float scale,
            const Threads& threads) {
  bucket.collect(/*makes_room=*/false);
  if (bucket.write(outputs, scale, threads)) return true;
  for (auto* residual : {&bucket.sender_residual(), &bucket.owner_residual()}) {
    std::fill(residual->begin(), residual->end(), 0.0F);
  }
  return false;
}

Problem::Problem(Nodes nodes, std::vector<Segment> segments, Random& random, int steps,
                 int infinite_step)
    : nodes_(std::move(nodes)),
      segments_(std::move(segments)),
      infinite_step_(infinite_step),
      inputs_(steps, std::vector(size_of(nodes_), zeros_like(segments_))),
      answers_(steps, zeros_like(segments_)) {
  for (auto& ranks : inputs_) {
    for (Tensors& tensors : ranks) {
      for (auto& tensor : tensors) {
        for (float& value : tensor) value = random.within_one();
      }
    }
  }
  if (infinite_step >= 0) inputs_[infinite_step].back().back().back() = INFINITY;

  // The cuts fall anywhere, so some parts are empty.
  std::int64_t chunks = 0;
  for (const Segment& each : segments_) chunks += ceil_div<std::int64_t>(each.values, kChunkValues);
  const int parts = lanes() * (nodes_.size() > 2 ? static_cast<int>(nodes_.size()) : 1);
  bounds_ = {0, chunks};
  for (int cut = 1; cut < parts; ++cut) {
    const std::int64_t bound = random.below(chunks + 1);
    bounds_.insert(std::lower_bound(bounds_.begin(), bounds_.end(), bound), bound);
  }

  int chunk = 0;
  for (int segment = 0; segment < static_cast<int>(segments_.size()); ++segment) {
    const int values = static_cast<int>(segments_[segment].values);
    for (int start = 0; start < values; start += kChunkValues) {
      solve_chunk(chunk++, segment, start, std::min(kChunkValues, values - start));
    }
  }
}

std::shared_ptr<Bucket> Problem::bucket(std::shared_ptr<Transport> transport,
                                        const std::string& name, std::uint32_t fingerprint) const {
  const int rank = transport->rank();
  Route route{static_cast<int>(nodes_.size()), nodes_[node_of(rank, nodes_)], {}, bounds_};
  const int lane = index_of(rank, route.neighbours);
  if (lane < lanes()) route.senders = senders(lane);
  const std::vector<Isa> isas = supported_isas();
  return std::make_shared<Bucket>(std::move(transport), name, segments_, std::move(route),
                                  fingerprint, isas[(rank + 1) % isas.size()]);
}

void Problem::check_result(Bucket& bucket, int step, const Threads& threads) const {
  Tensors outputs = zeros_like(segments_);
  CHECK(finish(bucket, views_of(outputs), kScale, threads) == (step != infinite_step_));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (step != infinite_step_) {
      CHECK(same_floats(outputs[i].data(), answers_[step][i].data(), outputs[i].size()));
    } else if (!kernels_for(segments_[i].codec, Isa::kScalar).lossless) {
      for (const float value : outputs[i]) CHECK(std::isfinite(value));  // the inf was held back
    }
  }
}

void Problem::check_collected(const Bucket& bucket, int step, const Threads& threads) const {
  Tensors outputs = zeros_like(segments_);
  CHECK(bucket.write(views_of(outputs), kScale, threads));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    CHECK(same_floats(outputs[i].data(), answers_[step][i].data(), outputs[i].size()));
  }
}

int Problem::lanes() const {
  std::size_t fewest = nodes_.front().size();
  for (const auto& node : nodes_) fewest = std::min(fewest, node.size());
  return static_cast<int>(fewest);
}

std::vector<int> Problem::senders(int lane) const {
  std::vector<int> ranks;
  for (const auto& node : nodes_) {
    ranks.insert(std::lower_bound(ranks.begin(), ranks.end(), node[lane]), node[lane]);
  }
  return ranks;
}

// Follows one chunk through all steps. Nodes are added in the order of their senders' ranks.
void Problem::solve_chunk(int chunk, int segment, int start, int count) {
  const auto part = std::upper_bound(bounds_.begin(), bounds_.end(), chunk) - bounds_.begin() - 1;
  const int lane = static_cast<int>(part * lanes() / (bounds_.size() - 1));
  const std::vector<float> zeros(count);
  std::vector node_sums(nodes_.size(), zeros);
  std::vector owned = zeros;
  for (int step = 0; step < static_cast<int>(answers_.size()); ++step) {
    if (step == infinite_step_) {
      std::fill(node_sums.begin(), node_sums.end(), zeros);
      owned = zeros;
      continue;
    }
    std::vector sums = zeros;
    for (const int sender : senders(lane)) {
      const int node = node_of(sender, nodes_);
      for (const int rank : nodes_[node]) {
        const float* input = inputs_[step][rank][segment].data() + start;
        for (int i = 0; i < count; ++i) node_sums[node][i] += input[i];
      }
      pass_on(segments_[segment], node_sums[node], nodes_.size() > 2 ? owned : sums);
    }
    if (nodes_.size() > 2) pass_on(segments_[segment], owned, sums);
    for (int i = 0; i < count; ++i) answers_[step][segment][start + i] = sums[i] * kScale;
  }
}

}  // namespace proofs
