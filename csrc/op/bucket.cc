// The phases of one bucket's allreduce on the C++ schedule. op/bucket.h lists them.
#include "op/bucket.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

namespace hvd_sparse {
namespace {

void check_size(std::int64_t bytes) {
  if (bytes > std::numeric_limits<std::int32_t>::max()) {
    throw std::length_error("a collective must stay under 2^31 bytes");
  }
}

}  // namespace

Bucket::Bucket(std::shared_ptr<Transport> transport, std::string name,
               std::vector<Segment> segments, Route route, std::uint32_t fingerprint, Isa isa)
    : transport_(std::move(transport)),
      name_(std::move(name)),
      coder_(std::move(segments), isa),
      framer_(coder_, fingerprint),
      route_(std::move(route)),
      lane_(index_of(transport_->rank(), route_.neighbours)) {
  route_.check(transport_->rank(), transport_->size(), coder_.layout().chunk_count());
  if (route_.senders.empty()) return;
  slice_ = route_.slice(lane_);
  if (route_.has_owners()) {
    shard_ = route_.part(lane_ * route_.nodes + index_of(transport_->rank(), route_.senders));
  }
  sender_residual_.resize(coder_.residual_values(slice_));
  owner_residual_.resize(coder_.residual_values(shard_));
}

// ---- Methods that run on the caller's thread

OutcomePtr Bucket::start(const std::vector<TensorView>& inputs, std::uint32_t step,
                         const std::optional<Introduction>& introduction, const Threads& threads) {
  if (inputs.size() != segments().size()) throw std::invalid_argument("one input for each segment");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool is_masked = segments()[i].masked_momentum != 0 && segments()[i].values > 0;
    if (is_masked != (inputs[i].momentum != nullptr) || (is_masked && is_hierarchical())) {
      throw std::invalid_argument("a masked momentum needs its buffer, and ranks as equals");
    }
  }
  if (outcome_ != nullptr && outcome_->wait(0) == State::kPending) {
    throw std::logic_error(name_ + " is still in flight");
  }
  // Allocate before the residuals change, so that running out of memory leaves them as they were.
  auto outcome = std::make_shared<Outcome>();
  const std::function<void()> proceed = [self = shared_from_this()] { self->launch(); };
  const std::function<void()> check_first = [&] {
    preflight(transport_, name_, *introduction, outcome, proceed);
  };
  outcome_ = nullptr;
  if (!is_set_aside_) collected_.clear();
  framer_.begin(step);
  read(inputs, threads);
  outcome_ = outcome;
  run_guarded(*outcome, introduction && transport_->size() > 1 ? check_first : proceed);
  return outcome;
}

void Bucket::read(const std::vector<TensorView>& inputs, const Threads& threads) {
  const bool dense = is_hierarchical();
  const Messages messages = dense ? route_.slices_for_senders() : parts_for_owners();
  const auto fill = [&](const BlankPayloads& payloads) {
    // One parallel loop covers all messages, because with many ranks a single message is too short
    // to split among threads.
    return all_of(threads, route_.all(), [&](ChunkRange task) {
      bool finite = true;
      for (std::size_t i = 0; i < messages.size(); ++i) {
        const ChunkRange chunks = overlap(task, messages[i].chunks);
        finite &= dense ? coder_.widen(chunks, inputs, payloads[i])
                        : coder_.encode(chunks, inputs, {sender_residual_.data(), 0}, payloads[i]);
      }
      return finite;
    });
  };
  framer_.compose(dense ? *dense_ : *encoded_, messages, dense ? Form::kDense : Form::kEncoded,
                  fill);
}

bool Bucket::collect(bool makes_room) {
  if (outcome_ == nullptr || outcome_->wait(0) != State::kComplete) {
    throw std::logic_error(name_ + " has no result");
  }
  collected_ = result_;
  outcome_ = nullptr;
  is_set_aside_ = makes_room;
  if (makes_room) std::swap(*gathered_buffer(), set_aside_);
  collected_finite_ = framer_.all_finite();
  return collected_finite_;
}

bool Bucket::write(const std::vector<TensorView>& outputs, float scale,
                   const Threads& threads) const {
  if (outputs.size() != segments().size()) {
    throw std::invalid_argument("one output for each segment");
  }
  if (collected_.empty()) throw std::logic_error(name_ + " has no result");
  const int copies = route_.copies();
  const bool finite = all_of(threads, route_.all(), [&](ChunkRange task) {
    bool all = true;
    for (int part = 0; part < route_.parts(); ++part) {
      const ChunkRange chunks = route_.part(part);
      all &=
          coder_.decode(overlap(task, chunks), collected_[std::size_t{1} * part * copies], copies,
                        kHeaderBytes + coder_.bytes(chunks, Form::kEncoded), scale, outputs);
    }
    return all;
  });
  return finite && collected_finite_;
}

// ---- The phases, each called when the one before is done

void Bucket::launch() {
  if (is_hierarchical()) {
    send("collect", dense_, route_.slices_for_senders(), Form::kDense, &Bucket::collected);
  } else {
    cross();
  }
}

void Bucket::collected() {
  if (!route_.senders.empty()) {
    recode(route_.neighbours, slice_, Form::kDense, sender_residual_, parts_for_owners(),
           *encoded_);
  }
  cross();
}

void Bucket::cross() {
  if (route_.has_owners()) {
    send("scatter", encoded_, parts_for_owners(), Form::kEncoded, &Bucket::scattered);
  } else {
    gather(encoded_);
  }
}

void Bucket::scattered() {
  if (!route_.senders.empty()) {
    recode(route_.senders, shard_, Form::kEncoded, owner_residual_, {{transport_->rank(), shard_}},
           *recoded_);
  }
  if (gathered_buffer() != incoming_) incoming_->pass_on();
  gather(recoded_);
}

void Bucket::gather(const BufferPtr& message) {
  if (is_hierarchical()) {
    send_copies("gather", *message, route_.senders, &Bucket::gathered);
  } else if (transport_->size() > 1) {
    transport_->allgather(name_ + ".gather", message, gathered_buffer(),
                          then("gather", &Bucket::gathered));
  } else {
    std::swap(*message, *incoming_);
    gathered();
  }
}

void Bucket::gathered() {
  result_ =
      framer_.accept(*gathered_buffer(), route_.lane_result(lane_, route_.senders), Form::kEncoded);
  if (!is_hierarchical()) {
    conclude();
    return;
  }
  if (!framer_.fault().empty()) framer_.compose(*incoming_, Messages(1), Form::kEncoded, nullptr);
  send_copies("share", *incoming_, route_.senders.empty() ? route_.senders : route_.neighbours,
              &Bucket::shared);
}

void Bucket::shared() {
  result_ = framer_.accept(*incoming_, route_.shared_result(), Form::kEncoded);
  conclude();
}

void Bucket::conclude() {
  // Once the outcome is settled, the caller may start again and replace outcome_, so copy it first.
  const OutcomePtr outcome = outcome_;
  const std::string& fault = framer_.fault();
  outcome->settle(fault.empty() ? State::kComplete : State::kRejected, fault.c_str());
}

// ---- Helpers of the phases

// Returns the buffer that receives the gather. When each rank is its own node, the owners' results
// reuse the buffer from which their parts were sent.
const BufferPtr& Bucket::gathered_buffer() const {
  return route_.has_owners() && !is_hierarchical() ? encoded_ : incoming_;
}

Messages Bucket::parts_for_owners() const {
  if (!route_.has_owners()) return {{transport_->rank(), slice_}};
  return route_.lane_result(lane_, route_.senders);
}

// Sums `chunks` from each of `senders` with the residual, and encodes them into `messages`.
void Bucket::recode(const std::vector<int>& senders, ChunkRange chunks, Form form,
                    Residual& residual, const Messages& messages, Buffer& to) {
  Messages expected;
  for (const int sender : senders) expected.push_back({sender, chunks});
  const Payloads sources = framer_.accept(*incoming_, expected, form);
  framer_.compose(to, messages, Form::kEncoded, [&](const BlankPayloads& payloads) {
    bool finite = true;
    for (std::size_t i = 0; i < messages.size(); ++i) {
      finite &= coder_.recode(messages[i].chunks, sources, form, {residual.data(), chunks.begin},
                              payloads[i]);
    }
    return finite;
  });
}

void Bucket::send(const char* phase, const BufferPtr& sent, const Messages& messages, Form form,
                  Phase next) {
  check_size(sent->size());
  std::vector<std::int32_t> split_bytes(transport_->size());
  for (const Message& message : messages) {
    split_bytes[message.rank] =
        static_cast<std::int32_t>(framer_.message_bytes(message.chunks, form));
  }
  alltoall(phase, sent, split_bytes, next);
}

void Bucket::send_copies(const char* phase, const Buffer& content, const std::vector<int>& ranks,
                         Phase next) {
  std::vector<std::int32_t> split_bytes(transport_->size());
  const std::int64_t bytes = content.size() * static_cast<std::int64_t>(ranks.size());
  check_size(bytes);
  copies_->resize(bytes);
  Byte* to = copies_->data();
  for (const int rank : ranks) {
    split_bytes[rank] = static_cast<std::int32_t>(content.size());
    to = std::copy_n(content.data(), content.size(), to);
  }
  alltoall(phase, copies_, split_bytes, next);
}

void Bucket::alltoall(const char* phase, const BufferPtr& sent,
                      const std::vector<std::int32_t>& split_bytes, Phase next) {
  transport_->alltoall(name_ + "." + phase, sent, split_bytes, incoming_, then(phase, next));
}

// Records that `phase` begins, and returns the callback that runs `next` when it succeeds.
Done Bucket::then(const char* phase, Phase next) {
  outcome_->enter(phase);
  return on_success(outcome_, [self = shared_from_this(), next] { ((*self).*next)(); });
}

}  // namespace hvd_sparse
