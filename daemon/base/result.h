// The one result type. Its error is the API's own message, so a refusal reaches the client as it
// was written, whatever layer made it.
#pragma once

#include <absl/functional/any_invocable.h>
#include <fmt/core.h>

#include <source_location>
#include <string>
#include <tl/expected.hpp>
#include <utility>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

using Error = v1::Error;
using Failure = tl::unexpected<Error>;

template <typename T = void>
using Result = tl::expected<T, Error>;

template <typename Signature>
using Function = absl::AnyInvocable<Signature>;

// Receives the result of an operation that finishes later.
template <typename T = void>
using Done = Function<void(Result<T>)>;

// Sets `retryable` from the reason. It is marked cold to keep error paths out of the instruction
// cache, since a successful request spends most of its time fetching instructions.
[[gnu::cold]] Error MakeError(v1::Reason reason, std::string message);

template <typename First, typename... Rest>
[[gnu::cold]] Error MakeError(v1::Reason reason, fmt::format_string<First, Rest...> format,
                              First&& first, Rest&&... rest) {
  return MakeError(reason,
                   fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...));
}

template <typename... Args>
[[gnu::cold]] Failure Fail(v1::Reason reason, fmt::format_string<Args...> format, Args&&... args) {
  return Failure(MakeError(reason, fmt::format(format, std::forward<Args>(args)...)));
}

// Passes on the error of a result of another type.
template <typename T, typename E>
[[gnu::cold]] tl::unexpected<E> Forward(const tl::expected<T, E>& failed) {
  return tl::unexpected(failed.error());
}

template <typename T>
Result<> WithoutValue(const Result<T>& result) {
  return result ? Result<>() : Forward(result);
}

// "TIMEOUT".
std::string ReasonName(v1::Reason reason);

// The text for an errno. Unlike strerror it is safe on any thread.
std::string ErrnoText(int error);

[[noreturn, gnu::cold]] void InvariantBroken(const char* invariant, std::source_location where);

// Aborts unless one of our own invariants holds. Never for anything that a client controls.
inline void Expect(bool holds, const char* invariant,
                   std::source_location where = std::source_location::current()) {
  if (!holds) {
    InvariantBroken(invariant, where);
  }
}

}  // namespace tensorlease::daemon

// Returns from the calling function with the error of a failed Result.
#define RETURN_IF_ERROR(expression)               \
  if (auto&& checked = (expression); !checked) {  \
    return tensorlease::daemon::Forward(checked); \
  }

// The same, and otherwise declares `name` as the Result's value.
#define ASSIGN_OR_RETURN(name, expression) \
  auto name##_result = (expression);       \
  RETURN_IF_ERROR(name##_result)           \
  auto& name = *name##_result  // NOLINT(bugprone-macro-parentheses): it is a declaration.
