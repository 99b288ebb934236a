// The status allreduce and the comparison of settings that can precede a bucket's allreduce.
#include "op/preflight.h"

#include <algorithm>
#include <string_view>

namespace hvd_sparse {
namespace {

bool all_alike(std::string_view lines, std::string_view own) {
  const std::string_view terms = own.substr(0, own.find_first_of("\t\n") + 1);
  while (!lines.empty()) {
    const auto end = lines.find('\n');
    if (end == std::string_view::npos || lines.substr(0, terms.size()) != terms) return false;
    lines.remove_prefix(end + 1);
  }
  return true;
}

void introduce(Transport& transport, const std::string& name, const std::string& introduction,
               const OutcomePtr& outcome, const std::function<void()>& proceed) {
  const auto sent = std::make_shared<Buffer>(static_cast<std::int64_t>(introduction.size()));
  const auto received = std::make_shared<Buffer>();
  std::copy(introduction.begin(), introduction.end(), sent->data());
  outcome->enter("agreement");
  transport.allgather(name + ".introduce", sent, received, on_success(outcome, [=] {
                        const std::string lines(received->data(),
                                                received->data() + received->size());
                        outcome->set_introductions(lines);
                        if (all_alike(lines, introduction)) {
                          proceed();
                        } else {
                          outcome->settle(State::kDisagreed);
                        }
                      }));
}

}  // namespace

void preflight(const std::shared_ptr<Transport>& transport, const std::string& name,
               const Introduction& introduction, const OutcomePtr& outcome,
               const std::function<void()>& proceed) {
  // One integer holds two counts: the ranks that are present, and the new ones in units of kNew.
  constexpr std::int32_t kNew = 2 * kMaxRanks;
  const auto count = std::make_shared<Buffer>(sizeof(std::int64_t));
  store(count->data(), std::int64_t{introduction.is_new ? kNew + 1 : 1});
  const auto counted = [=] {
    const auto sum = load<std::int64_t>(count->data());
    if (sum % kNew != transport->size()) {
      outcome->settle(State::kJoined, std::to_string(sum % kNew).c_str());
    } else if (sum < kNew) {
      proceed();
    } else {
      introduce(*transport, name, introduction.line, outcome, proceed);
    }
  };
  outcome->enter("status allreduce");
  transport->sum_int(name + ".count", count, on_success(outcome, counted));
}

}  // namespace hvd_sparse
