// Who does what in an allreduce, as one rank sees it.
//
// The ranks form nodes. Where no host sums first, each is a node of its own. The bucket is
// cut into one slice for each lane, and the first ranks of a node are its senders: each takes one
// lane across the network. With more than two nodes, a slice is cut again into one shard for each
// node, whose sender owns it. Each of the resulting ranges of chunks is a part, and travels as one
// message.
#pragma once

#include <cstdint>
#include <vector>

#include "op/layout.h"

namespace hvd_sparse {

// Some chunks on their way to a rank, or from it.
struct Message {
  int rank;  // its receiver or its sender
  ChunkRange chunks;
};

using Messages = std::vector<Message>;

// One rank's part in the allreduce of one bucket.
struct Route {
  int nodes = 1;
  std::vector<int> neighbours;       // the ranks of this node, ascending
  std::vector<int> senders;          // of this rank's lane, ascending; none if it is no sender
  std::vector<std::int64_t> bounds;  // each part's first chunk, then the count of chunks

  [[nodiscard]] bool has_owners() const { return nodes > 2; }
  [[nodiscard]] int parts() const { return static_cast<int>(bounds.size()) - 1; }
  [[nodiscard]] int parts_per_lane() const { return has_owners() ? nodes : 1; }
  [[nodiscard]] int lanes() const { return parts() / parts_per_lane(); }
  // How many messages hold each part in the end. Without owners, every rank adds them up.
  [[nodiscard]] int copies() const { return has_owners() ? 1 : nodes; }

  [[nodiscard]] ChunkRange all() const { return {0, bounds.back()}; }
  [[nodiscard]] ChunkRange part(int index) const { return {bounds[index], bounds[index + 1]}; }
  [[nodiscard]] ChunkRange slice(int lane) const;

  [[nodiscard]] Messages slices_for_senders() const;
  // One message from each of `senders`, who stand for the nodes.
  [[nodiscard]] Messages lane_result(int lane, const std::vector<int>& senders) const;
  // Every lane's result, as this node's senders hand it on.
  [[nodiscard]] Messages shared_result() const;

  // Throws std::invalid_argument unless the route fits the rank and the bucket.
  void check(int rank, int size, std::int64_t chunk_count) const;
};

// The position of `rank` in `ranks`, or their count.
int index_of(int rank, const std::vector<int>& ranks);

}  // namespace hvd_sparse
