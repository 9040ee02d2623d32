#include "service/file_keeper.h"

#include "base/log.h"

namespace tensorlease::daemon {

FileKeeper::FileKeeper(Scheduler& scheduler, const std::string& socket, Locks locks,
                       StateFile& state)
    : scheduler_(scheduler), locks_(locks), state_(state) {
  std::error_code error;
  folder_ = std::filesystem::absolute(socket, error).parent_path();
  folder_mode_ = std::filesystem::status(folder_, error).permissions();
  Restore();
}

void FileKeeper::Restore() {
  std::error_code error;
  if (std::filesystem::create_directories(folder_, error)) {
    std::filesystem::permissions(folder_, folder_mode_, error);
  }
  const Result<> has_prefix = locks_.prefix.Restore();
  // Restore the state only if we hold the socket's lock, since otherwise it is another daemon's.
  const Result<> has_socket = locks_.socket.Restore().map([this] { state_.Restore(); });
  const Result<>& restored = has_socket ? has_prefix : has_socket;
  if (!std::exchange(failing_, !restored) && !restored) {
    Log(Severity::kWarning, "a lock was deleted, and cannot be taken again: {}",
        restored.error().message());
  }
  next_ = scheduler_.After(std::chrono::seconds(1), [this] { Restore(); });
}

}  // namespace tensorlease::daemon
