#include "transport/mpi/communicator.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <limits>
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>

namespace adasum {
namespace {

pid_t starter = 0;

bool finalized() {
  int answer = 0;
  MPI_Finalized(&answer);
  return answer != 0;
}

// Finalizing waits for all ranks. A failing process skips it, so that the launcher ends the job.
void finalizeOnSuccess(int status, void* /*unused*/) {
  if (status == 0 && getpid() == starter && !finalized()) {
    MPI_Finalize();
  }
}

// A later communicator may get a freed one's number, and with it the messages that still come for
// that. So one is freed only once all its members have ended it in good health.
class Retired {
 public:
  static Retired& ofProcess() {
    static auto& retired = *new Retired;
    return retired;
  }

  void add(std::vector<MPI_Comm> channels) {
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_.emplace_back(Entry{std::move(channels), MPI_REQUEST_NULL});
    MPI_Ibarrier(entry.channels[0], &entry.allHaveEnded);
  }

  void freeEnded() {
    const std::scoped_lock lock(mutex_);
    entries_.remove_if([](Entry& entry) {
      int done = 0;
      MPI_Test(&entry.allHaveEnded, &done, MPI_STATUS_IGNORE);
      for (size_t i = 0; done != 0 && i < entry.channels.size(); ++i) {
        MPI_Comm_free(&entry.channels[i]);
      }
      return done != 0;
    });
  }

 private:
  struct Entry {
    std::vector<MPI_Comm> channels;
    MPI_Request allHaveEnded;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
};

// MPI counts in ints, so a long message is one item of a type made for it.
class Bytes {
 public:
  explicit Bytes(int64_t bytes) {
    if (bytes <= std::numeric_limits<int>::max()) {
      count = static_cast<int>(bytes);
      return;
    }
    constexpr int kBlock = 1 << 30;
    MPI_Datatype block = MPI_DATATYPE_NULL;
    checkMpi(MPI_Type_contiguous(kBlock, MPI_BYTE, &block));
    const std::array lengths{static_cast<int>(bytes / kBlock), static_cast<int>(bytes % kBlock)};
    const std::array<MPI_Aint, 2> offsets{0, bytes - lengths[1]};
    const std::array types{block, type};
    checkMpi(MPI_Type_create_struct(2, lengths.data(), offsets.data(), types.data(), &type));
    checkMpi(MPI_Type_commit(&type));
    MPI_Type_free(&block);
  }
  ~Bytes() {
    if (type != MPI_BYTE) {
      MPI_Type_free(&type);  // requests that use it keep it alive
    }
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;

  int count = 1;
  MPI_Datatype type = MPI_BYTE;
};

}  // namespace

void checkMpi(int code) {
  if (code != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    throw std::runtime_error(text.data());
  }
}

void startMpi() {
  if (finalized()) {
    throw std::runtime_error("adasum: MPI has already been finalized");
  }
  int started = 0;
  int threads = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    checkMpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threads));
    starter = getpid();
    on_exit(finalizeOnSuccess, nullptr);
  }
  MPI_Query_thread(&threads);
  if (threads < MPI_THREAD_MULTIPLE) {
    throw std::runtime_error(
        "adasum: MPI must be started with MPI_THREAD_MULTIPLE; with mpi4py, leave rc.thread_level "
        "at 'multiple'");
  }
}

bool Requests::test() {
  int done = 0;
  std::vector<MPI_Status> statuses(handles.size());
  const int code =
      MPI_Testall(static_cast<int>(handles.size()), handles.data(), &done, statuses.data());
  for (size_t i = 0; code == MPI_ERR_IN_STATUS && i < statuses.size(); ++i) {
    checkMpi(statuses[i].MPI_ERROR == MPI_ERR_PENDING ? MPI_SUCCESS : statuses[i].MPI_ERROR);
  }
  checkMpi(code);
  if (done != 0 && !receives.empty()) {
    source = statuses[receives.back()].MPI_SOURCE;
  }
  return done != 0;
}

void Requests::abandon() {
  for (const size_t index : receives) {
    if (handles[index] != MPI_REQUEST_NULL) {
      MPI_Cancel(&handles[index]);
      MPI_Request_free(&handles[index]);
    }
  }
}

Communicator::Communicator(const std::vector<int>& worldRanks, int tag)
    : size_(static_cast<int>(worldRanks.size())), channels_(kChannels) {
  Retired::ofProcess().freeEnded();
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group members = MPI_GROUP_NULL;
  checkMpi(MPI_Comm_group(MPI_COMM_WORLD, &world));
  checkMpi(MPI_Group_incl(world, size_, worldRanks.data(), &members));
  checkMpi(MPI_Comm_create_group(MPI_COMM_WORLD, members, tag, channels_.data()));
  MPI_Group_free(&members);
  MPI_Group_free(&world);
  checkMpi(MPI_Comm_set_errhandler(channels_[0], MPI_ERRORS_RETURN));
  checkMpi(MPI_Comm_rank(channels_[0], &rank_));
  for (int channel = 1; channel < kChannels; ++channel) {
    checkMpi(MPI_Comm_dup(channels_[0], &channels_[channel]));
  }
}

Communicator::~Communicator() {
  if (!broken_ && !finalized()) {
    Retired::ofProcess().add(std::move(channels_));
  }
}

void Communicator::send(Requests& requests, Channel channel, const Message& message,
                        int tag) const {
  const Bytes bytes(message.bytes);
  checkMpi(MPI_Isend(message.data, bytes.count, bytes.type, message.peer, tag, channels_[channel],
                     requests.add()));
}

void Communicator::receive(Requests& requests, Channel channel, const Message& message,
                           int tag) const {
  const Bytes bytes(message.bytes);
  requests.receives.push_back(requests.handles.size());
  checkMpi(MPI_Irecv(message.data, bytes.count, bytes.type,
                     message.peer < 0 ? MPI_ANY_SOURCE : message.peer, tag, channels_[channel],
                     requests.add()));
}

}  // namespace adasum
