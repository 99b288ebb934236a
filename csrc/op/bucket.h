// The compressed allreduce of one bucket, with error feedback. op/route.h has the vocabulary.
//
//   start()    encode the inputs and the residual
//   scatter    with owners: each sums its shard, adds its own residual, and encodes again
//   gather     every sender gets every message of its lane
//   collect()  take the result, which write() decodes
//
// Where nodes hold several ranks, there are two more phases. start() does not encode. In the
// collect phase, dense slices go to the node's senders, which sum and encode them. In the final
// share phase, the senders pass the gathered messages to the ranks of their node.
//
// The public methods run on the caller's thread, and only they see tensors. The phases run in the
// transport's callbacks, which touch only this object and keep it alive.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "op/coder.h"
#include "op/framer.h"
#include "op/outcome.h"
#include "op/pages.h"
#include "op/preflight.h"
#include "op/route.h"
#include "op/threads.h"
#include "op/transport.h"

namespace hvd_sparse {

// Runs one bucket's allreduces, one at a time, and keeps its residuals between them.
class Bucket : public std::enable_shared_from_this<Bucket> {
 public:
  // A bucket must be owned by a shared pointer. One thread at a time may call its methods.
  Bucket(std::shared_ptr<Transport> transport, std::string name, std::vector<Segment> segments,
         Route route, std::uint32_t fingerprint, Isa isa);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  // Launches an allreduce of the inputs, one for each segment, and returns without waiting. With an
  // `introduction`, the checks of op/preflight.h run first. The previous allreduce must have ended.
  // If this method throws, the residuals are unchanged.
  OutcomePtr start(const std::vector<TensorView>& inputs, std::uint32_t step,
                   const std::optional<Introduction>& introduction, const Threads& threads);

  // Takes the result after State::kComplete, and returns whether all that went into it was finite.
  // write() can read it until the next start(), or with `makes_room` until the next collect().
  bool collect(bool makes_room);
  // Writes the collected sum times `scale`. If the reduction held inf or NaN, it returns false, and
  // the lossy chunks that held them are in the residuals and not in the sum.
  [[nodiscard]] bool write(const std::vector<TensorView>& outputs, float scale,
                           const Threads& threads) const;

  // Return the residuals of this rank's slice and of its shard. Do not touch them while an
  // allreduce is pending.
  Residual& sender_residual() { return sender_residual_; }
  Residual& owner_residual() { return owner_residual_; }

  [[nodiscard]] const std::vector<Segment>& segments() const { return coder_.layout().segments(); }

 private:
  using Phase = void (Bucket::*)();

  [[nodiscard]] bool is_hierarchical() const { return route_.nodes < transport_->size(); }
  [[nodiscard]] const BufferPtr& gathered_buffer() const;
  [[nodiscard]] Messages parts_for_owners() const;

  void read(const std::vector<TensorView>& inputs, const Threads& threads);
  void recode(const std::vector<int>& senders, ChunkRange chunks, Form form, Residual& residual,
              const Messages& messages, Buffer& to);
  void send(const char* phase, const BufferPtr& sent, const Messages& messages, Form form,
            Phase next);
  void send_copies(const char* phase, const Buffer& content, const std::vector<int>& ranks,
                   Phase next);
  void alltoall(const char* phase, const BufferPtr& sent,
                const std::vector<std::int32_t>& split_bytes, Phase next);
  Done then(const char* phase, Phase next);

  void launch();
  void collected();
  void cross();
  void scattered();
  void gather(const BufferPtr& message);
  void gathered();
  void shared();
  void conclude();

  std::shared_ptr<Transport> transport_;
  std::string name_;
  Coder coder_;
  Framer framer_;
  Route route_;
  int lane_;
  ChunkRange slice_;  // empty unless this rank is a sender
  ChunkRange shard_;  // empty unless this rank is an owner
  Residual sender_residual_;
  Residual owner_residual_;

  BufferPtr dense_ = std::make_shared<Buffer>();
  BufferPtr encoded_ = std::make_shared<Buffer>();
  BufferPtr recoded_ = std::make_shared<Buffer>();
  BufferPtr copies_ = std::make_shared<Buffer>();
  BufferPtr incoming_ = std::make_shared<Buffer>();

  // The collected result, which Horovod's thread never touches.
  Payloads collected_;
  Buffer set_aside_;
  bool is_set_aside_ = false;
  bool collected_finite_ = true;

  // The allreduce in progress.
  OutcomePtr outcome_;
  Payloads result_;  // route_.copies() payloads for each part, in gathered_buffer()
};

}  // namespace hvd_sparse
