// Derives each phase's messages from a route, and validates the route.
#include "op/route.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace hvd_sparse {
namespace {

bool lists_ranks_with(int rank, int size, const std::vector<int>& ranks) {
  return std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal<>()) == ranks.end() &&
         std::binary_search(ranks.begin(), ranks.end(), rank) && ranks.front() >= 0 &&
         ranks.back() < size;
}

}  // namespace

int index_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

ChunkRange Route::slice(int lane) const {
  const int first = lane * parts_per_lane();
  return {bounds[first], bounds[first + parts_per_lane()]};
}

Messages Route::slices_for_senders() const {
  Messages messages(lanes());
  for (int lane = 0; lane < lanes(); ++lane) messages[lane] = {neighbours[lane], slice(lane)};
  return messages;
}

Messages Route::lane_result(int lane, const std::vector<int>& senders) const {
  Messages messages(senders.size());
  for (int node = 0; node < static_cast<int>(senders.size()); ++node) {
    messages[node] = {senders[node], has_owners() ? part(lane * nodes + node) : slice(lane)};
  }
  return messages;
}

Messages Route::shared_result() const {
  Messages messages;
  for (int lane = 0; lane < lanes(); ++lane) {
    const Messages more = lane_result(lane, std::vector(nodes, neighbours[lane]));
    messages.insert(messages.end(), more.begin(), more.end());
  }
  return messages;
}

void Route::check(int rank, int size, std::int64_t chunk_count) const {
  const bool covers = nodes >= 1 && nodes <= size && parts() >= 1 &&
                      parts() % parts_per_lane() == 0 && bounds.front() == 0 &&
                      bounds.back() == chunk_count && std::is_sorted(bounds.begin(), bounds.end());
  if (!covers) throw std::invalid_argument("the route's parts do not cover the bucket");
  const bool in_node = lists_ranks_with(rank, size, neighbours) &&
                       lanes() <= static_cast<int>(neighbours.size()) &&
                       (nodes < size || neighbours.size() == 1);
  const bool in_lane =
      index_of(rank, neighbours) < lanes()
          ? lists_ranks_with(rank, size, senders) && static_cast<int>(senders.size()) == nodes
          : senders.empty();
  if (!in_node || !in_lane) throw std::invalid_argument("the route does not fit this rank");
}

}  // namespace hvd_sparse
