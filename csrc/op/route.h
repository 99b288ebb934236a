// Describes which rank sends which chunks to whom in an allreduce, as one rank sees it. The terms:
//
//   node     the ranks of a host, which sum densely first; without that sum, each rank is a node
//   sender   one of a node's first ranks, which send over the network for it
//   lane     the senders at the same position in every node
//   slice    the chunks of the bucket that one lane reduces
//   shard    with more than two nodes, one node's piece of a slice
//   owner    the sender that sums a shard
//   part     a shard, or a slice if there are no shards; it travels as one message
#pragma once

#include <cstdint>
#include <vector>

#include "op/layout.h"

namespace hvd_sparse {

// A range of chunks that is sent to a rank, or received from it.
struct Message {
  int rank;  // its receiver or its sender
  ChunkRange chunks;
};

using Messages = std::vector<Message>;

// One rank's role in the allreduce of one bucket.
struct Route {
  int nodes = 1;
  std::vector<int> neighbours;       // the ranks of this node, ascending
  std::vector<int> senders;          // this rank's lane, ascending; empty if it is not a sender
  std::vector<std::int64_t> bounds;  // each part's first chunk, then the count of chunks

  [[nodiscard]] bool has_owners() const { return nodes > 2; }
  [[nodiscard]] int parts() const { return static_cast<int>(bounds.size()) - 1; }
  [[nodiscard]] int parts_per_lane() const { return has_owners() ? nodes : 1; }
  [[nodiscard]] int lanes() const { return parts() / parts_per_lane(); }
  // Returns how many messages hold each part in the end. Without owners, every rank adds them up.
  [[nodiscard]] int copies() const { return has_owners() ? 1 : nodes; }

  [[nodiscard]] ChunkRange all() const { return {0, bounds.back()}; }
  [[nodiscard]] ChunkRange part(int index) const { return {bounds[index], bounds[index + 1]}; }
  [[nodiscard]] ChunkRange slice(int lane) const;

  [[nodiscard]] Messages slices_for_senders() const;
  // Returns the messages that hold a lane's result. `senders` names one rank for each node.
  [[nodiscard]] Messages lane_result(int lane, const std::vector<int>& senders) const;
  // Returns the messages of all lanes' results, as this node's senders pass them on.
  [[nodiscard]] Messages shared_result() const;

  // Throws std::invalid_argument unless the route fits the rank and the bucket.
  void check(int rank, int size, std::int64_t chunk_count) const;
};

// Returns the position of `rank` in `ranks`, or their count if it is not among them.
int index_of(int rank, const std::vector<int>& ranks);

}  // namespace hvd_sparse
