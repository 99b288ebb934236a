// Exchanges in which something fails: every rank must end, and with the right bits or the cause.
#include <atomic>
#include <cstddef>
#include <limits>

#include "job.h"
#include "op/local_transport.h"

namespace proofs {
namespace {

void random_failures() {
  std::atomic<int> failed = 0;
  std::atomic<int> survived = 0;
  for_each_job(2, 6, [&](const Nodes& nodes, bool preflight, Random& random) {
    const auto problems = two_problems(nodes, random, 0);
    Weather weather = calm(random);
    weather.fail_one_in = 4 << random.below(8);
    Network network(size_of(nodes), weather);
    network.run_in_background();
    on_each_rank(size_of(nodes), [&](int rank) {
      const OutcomePtr outcome = train(problems, network.transport(rank), preflight);
      ++(outcome == nullptr ? survived : failed);
      if (outcome == nullptr) return;
      CHECK(outcome->wait(0) == State::kFailed && outcome->detail() == kInjectedError);
      CHECK(*outcome->phase() != '\0');
      network.shut_down();
    });
  });
  CHECK(failed > 0 && survived > 0);
}

void restart_after_failure() {
  for_each_job(2, 3, [](const Nodes& nodes, bool preflight, Random& random) {
    const Problem problem(nodes, random_segments(random), random, 2);
    Network network(size_of(nodes), calm(random));
    const auto bucket = problem.bucket(network.transport(0), "bucket");
    const auto hello = introduction(preflight, 0);
    Tensors outputs = problem.inputs(0, 0);
    const auto finish = [&] { proofs::finish(*bucket, views_of(outputs), 1); };
    CHECK(throws<std::logic_error>(finish));

    const OutcomePtr first = start(problem, *bucket, 0, 0, hello);
    const auto residual = bucket->sender_residual();
    CHECK(throws<std::logic_error>([&] { start(problem, *bucket, 0, 1, hello); }));
    CHECK(throws<std::logic_error>(finish));
    CHECK(bucket->sender_residual() == residual);

    std::thread closer([&] { network.shut_down(); });
    CHECK(settled(first) == State::kFailed);
    CHECK(start(problem, *bucket, 0, 1, hello)->wait(0) == State::kFailed);
    CHECK(throws<std::logic_error>(finish));
    closer.join();
  });
}

struct Damage {
  void (*apply)(Bytes&);
  const char* complaint;
};

const Damage kDamages[] = {
    {[](Bytes& bytes) { bytes[offsetof(Header, magic)] ^= 1; }, "not an hvd_sparse message"},
    {[](Bytes& bytes) { bytes[offsetof(Header, version)] ^= 0x80; }, "uses wire format"},
    {[](Bytes& bytes) { bytes[offsetof(Header, flags)] ^= kRejectedFlag; }, "rejected another"},
    {[](Bytes& bytes) { bytes[offsetof(Header, step)] ^= 1; }, "is at step 1, not 0"},
    {[](Bytes& bytes) { bytes[offsetof(Header, fingerprint)] ^= 1; }, "other codecs or lengths"},
    {[](Bytes& bytes) { bytes[offsetof(Header, payload_bytes) + 3] ^= 0x80; }, " bytes, not "},
    {[](Bytes& bytes) { bytes.clear(); }, "cut short"},
    {[](Bytes& bytes) { bytes.resize(kHeaderBytes - 1); }, "cut short"},
    {[](Bytes& bytes) { bytes.pop_back(); }, "cut short"},
    {[](Bytes& bytes) { bytes.push_back(0); }, "more bytes arrived"},
};

// Each kind of damage, in each phase that brings the victim anything.
void damaged_messages() {
  for_each_job(2, 1, [](const Nodes& nodes, bool last_rank, Random& random) {
    const int victim = last_rank ? size_of(nodes) - 1 : 0;
    const Problem problem(nodes, random_segments(random), random, 1);
    for (const Damage& damage : kDamages) {
      int arrivals = 1;
      for (int target = 0; target < arrivals; ++target) {
        arrivals = 0;
        Weather weather = calm(random);
        weather.damage = [&](int rank, Bytes& bytes) {
          if (rank == victim && !bytes.empty() && arrivals++ == target) damage.apply(bytes);
        };
        const auto outcomes = exchange_once(problem, size_of(nodes), weather, false);
        CHECK(settled(outcomes[victim]) == State::kRejected);
        CHECK(mentions(outcomes[victim], damage.complaint));
        for (const auto& outcome : outcomes) CHECK(settled(outcome) != State::kFailed);
      }
    }
  });
}

void out_of_step() {
  for_each_job(2, 3, [](const Nodes& nodes, bool preflight, Random& random) {
    const int size = size_of(nodes);
    const int stray = random.below(size);
    const bool other_lengths = random.below(2) == 0;
    const Problem problem(nodes, random_segments(random), random, 2);
    const Problem other(nodes, random_segments(random), random, 1);
    Network network(size, calm(random));
    network.run_in_background();
    std::atomic<int> explained = 0;
    on_each_rank(size, [&](int rank) {
      const bool differs = rank == stray && other_lengths;
      const Problem& own = differs ? other : problem;
      const auto bucket = own.bucket(network.transport(rank), "bucket", differs ? 1 : 0);
      const int step = rank == stray && !other_lengths ? 1 : 0;
      const auto outcome = start(own, *bucket, rank, step, introduction(preflight, rank));
      CHECK(settled(outcome) == State::kRejected);
      explained += mentions(outcome, other_lengths ? "other codecs or lengths" : "is at step");
    });
    CHECK(explained > 0);
  });
}

void preflight_refusals() {
  for_each_job(2, 2, [](const Nodes& nodes, bool one_has_joined, Random& random) {
    const int live = size_of(nodes) - one_has_joined;
    const int stray = random.below(live);
    const std::string ending = random.below(2) == 0 ? "\thost\n" : "\n";
    const Problem problem(nodes, random_segments(random), random, 1);
    Weather weather = calm(random);
    weather.joined_ranks = one_has_joined;
    Network network(size_of(nodes), weather);
    network.run_in_background();
    on_each_rank(live, [&](int rank) {
      const Introduction hello{(rank == stray ? "terms2" : "terms") + ending, rank == stray};
      const auto outcome =
          start(problem, *problem.bucket(network.transport(rank), "bucket"), rank, 0, hello);
      CHECK(settled(outcome) == (one_has_joined ? State::kJoined : State::kDisagreed));
      CHECK(one_has_joined ? outcome->detail() == std::to_string(live)
                           : outcome->introductions().find("terms2") != std::string::npos);
    });
  });
}

void impossible_buckets() {
  const auto transport = make_local_transports(3)[1];
  const auto refused = [&](const Segment& segment, const Route& route) {
    return throws<std::invalid_argument>(
        [&] { Bucket(transport, "bucket", {segment}, route, 0, Isa::kScalar); });
  };
  const Segment segment{10, {}};
  const Route route{3, {1}, {0, 1, 2}, {0, 0, 1, 1}};
  CHECK(!refused(segment, route));
  CHECK(refused({-1, {}}, route));
  CHECK(refused({std::numeric_limits<std::int64_t>::max(), {}}, route));
  CHECK(refused({10, {static_cast<CodecId>(codec_count()), 0}}, route));
  CHECK(refused({10, {CodecId::kQuant, 16}}, route));
  CHECK(refused({10, {CodecId::kTopK, sparse_parameter(1000, 3)}}, route));
  CHECK(refused({10, {CodecId::kSign, 0}, 1, /*masked_momentum=*/0.5F}, route));
  for (const std::vector<std::int64_t>& bounds :
       {std::vector<std::int64_t>{}, {0}, {0, 1}, {0, 2, 1, 1}, {0, 0, 1, 2}, {-1, 0, 1, 1}}) {
    CHECK(refused(segment, {3, route.neighbours, route.senders, bounds}));
  }
  for (const std::vector<int>& ranks : {std::vector<int>{}, {0}, {1, 2}, {0, 1, 3}, {0, 1, 1}}) {
    CHECK(refused(segment, {3, ranks, route.senders, route.bounds}));
    CHECK(refused(segment, {3, route.neighbours, ranks, route.bounds}));
  }
  for (const int nodes : {-1, 0, 1, 2, 4}) {
    CHECK(refused(segment, {nodes, route.neighbours, route.senders, route.bounds}));
  }
}

}  // namespace
}  // namespace proofs

int main(int argc, char** argv) {
  using namespace proofs;
  return run_named(argc, argv,
                   {{"random_failures", random_failures},
                    {"restart_after_failure", restart_after_failure},
                    {"damaged_messages", damaged_messages},
                    {"out_of_step", out_of_step},
                    {"preflight_refusals", preflight_refusals},
                    {"impossible_buckets", impossible_buckets}});
}
