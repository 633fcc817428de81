// NCCL's send and receive, for non-blocking communicators driven by one thread. A group's work
// reaches its streams only after some polls, the sender's before the receiver's, and each side
// holds up its stream until the other has arrived.
#include <nccl.h>

#include <cstring>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "tests/cuda/sim/machine.h"

using reckv::sim::Call;
using reckv::sim::machine;
using reckv::sim::NcclFault;
using reckv::sim::Require;

namespace reckv::sim {

struct Transfer {
  void* data;
  size_t bytes;
  int peer;
  ncclComm_t communicator;
  CUstream_st* stream;
};

struct Group {
  std::vector<ncclComm_t> created;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  int polls_left = 0;
  bool sender_launched = false;
};

}  // namespace reckv::sim

using reckv::sim::Group;
using reckv::sim::Transfer;

struct ncclComm {
  int gpu;
  int rank;
  int ranks;
  ncclResult_t error = ncclSuccess;
  std::shared_ptr<Group> in_progress;
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
};

namespace {

thread_local std::shared_ptr<Group> open_group;

void QueueMessage(const Transfer& send, const Transfer& receive) {
  Require(send.peer == receive.communicator->rank && receive.peer == send.communicator->rank &&
              send.bytes == receive.bytes,
          "a send and its receive do not match");
  const NcclFault fault = machine().nccl_fault;
  if (fault == NcclFault::kFailsLater) receive.communicator->error = ncclSystemError;
  ++machine().counters.nccl_messages;
  const std::shared_ptr<bool> aborted = receive.communicator->aborted;
  const auto deliver = [send, receive, aborted] {
    if (*aborted) return;
    machine().gpus[send.stream->gpu].memory.Open();
    machine().gpus[receive.stream->gpu].memory.Open();
    std::memcpy(receive.data, send.data, send.bytes);
  };
  const auto stuck = [fault, aborted] { return fault != NcclFault::kNone && !*aborted; };
  machine().Queue(*receive.stream, {deliver, send.stream->End(), stuck});
  machine().Queue(*send.stream, {.after = receive.stream->End()});
}

ncclResult_t AddTransfer(std::vector<Transfer> Group::*side, const void* data, size_t bytes,
                         int peer, ncclComm_t communicator, cudaStream_t stream) {
  const Call call;
  if (call->nccl_fault == NcclFault::kRefusesCalls) return ncclSystemError;
  Require(open_group != nullptr, "a send or receive outside a group would hang its thread");
  Require(communicator->in_progress == nullptr, "a communicator was used while still in progress");
  if (peer < 0 || peer >= communicator->ranks || stream->gpu != communicator->gpu ||
      !call->gpus[communicator->gpu].memory.Holds(data, bytes)) {
    return ncclInvalidArgument;
  }
  (*open_group.*side).push_back({const_cast<void*>(data), bytes, peer, communicator, stream});
  return ncclSuccess;
}

// Takes the group a step further. True once all of it is queued.
bool Launch(Group& group, std::function<void()>& between_launches) {
  if (--group.polls_left > 0) return false;
  if (group.sends.empty()) return true;
  if (!std::exchange(group.sender_launched, true)) {
    machine().lone_nccl_kernel = group.sends.front().communicator->aborted;
    between_launches = std::exchange(machine().between_nccl_launches, nullptr);
    return false;
  }
  if (machine().allocators_behind_nccl > 0) return false;
  machine().lone_nccl_kernel = nullptr;
  for (size_t i = 0; i < group.sends.size(); ++i) QueueMessage(group.sends[i], group.receives[i]);
  group.sends.clear();
  return true;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "simulated error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  id->value = 1;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId /*id*/,
                                    int rank, ncclConfig_t* config) {
  const Call call;
  Require(open_group != nullptr, "one thread must create its communicators in a group");
  Require(config->blocking == 0, "a blocking communicator cannot be aborted safely");
  *communicator = new ncclComm{call->CurrentGpu(), rank, ranks};
  ++call->counters.live_resources;
  open_group->created.push_back(*communicator);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  Require(open_group == nullptr, "an NCCL group was left open");
  open_group = std::make_shared<Group>();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Call call;
  const std::shared_ptr<Group> group = std::exchange(open_group, nullptr);
  if (group == nullptr) return ncclInvalidUsage;
  Require(group->sends.size() == group->receives.size(), "a send has no receive in its group");
  if (!group->created.empty() && !group->sends.empty()) return ncclInvalidUsage;
  group->polls_left = 1 + call->Below(6);
  std::set<int> gpus;
  for (ncclComm_t communicator : group->created) {
    Require(std::ssize(group->created) == communicator->ranks, "a rank is missing");
    if (!gpus.insert(communicator->gpu).second) communicator->error = ncclInvalidUsage;
    communicator->in_progress = group;
  }
  for (const Transfer& send : group->sends) send.communicator->in_progress = group;
  for (const Transfer& receive : group->receives) receive.communicator->in_progress = group;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  std::function<void()> between_launches;
  {
    const Call call;
    if (communicator->in_progress == nullptr) {
      *state = communicator->error;
    } else if (Launch(*communicator->in_progress, between_launches)) {
      communicator->in_progress = nullptr;
      *state = ncclSuccess;
    } else {
      *state = ncclInProgress;
    }
  }
  if (between_launches) between_launches();
  return ncclSuccess;
}

// As in NCCL, it stops this rank's kernels, and then joins the thread that launches everyone's.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  {
    const Call call;
    *communicator->aborted = true;
    if (call->lone_nccl_kernel == communicator->aborted) call->lone_nccl_kernel = nullptr;
  }
  reckv::sim::BlockUntil([] { return machine().allocators_behind_nccl == 0; },
                         "aborting one communicator waits for the kernel of another");
  --Call()->counters.live_resources;
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t /*type*/, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return AddTransfer(&Group::sends, from, count, peer, communicator, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t /*type*/, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return AddTransfer(&Group::receives, to, count, peer, communicator, stream);
}
