#include "api/transport/outbox.h"

#include "api/transport/inbox.h"

namespace tensorlease::daemon {

void Outbox::Append(std::string_view bytes) {
  (large_.empty() ? first_ : large_.back().after) += bytes;
  size_ += bytes.size();
}

void Outbox::Append(EncodedResponse response) {
  if (response.bytes.size() <= kCallBytes) {
    Append(response.bytes);
  } else {
    size_ += response.bytes.size();
    large_.push_back({.response = std::move(response)});
  }
}

std::string_view Outbox::Front() const {
  const bool is_large = first_.empty() && !large_.empty();
  return std::string_view(is_large ? large_.front().response.bytes : first_).substr(sent_);
}

void Outbox::Drop(size_t count) {
  size_ -= count;
  sent_ += count;
  if (!first_.empty()) {
    // Erase only once half has been sent, which keeps the total cost linear.
    if (sent_ >= first_.size() - sent_) {
      first_.erase(0, std::exchange(sent_, 0));
    }
    if (first_.empty() && first_.capacity() > kMostKeptBytes) {
      first_.shrink_to_fit();
    }
  } else if (!large_.empty() && sent_ == large_.front().response.bytes.size()) {
    first_ = std::move(large_.front().after);
    scheduler_.Discard(std::exchange(sent_, 0), std::move(large_.front().response.bytes));
    large_.pop_front();
  }
}

}  // namespace tensorlease::daemon
