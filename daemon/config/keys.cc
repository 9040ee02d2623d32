#include "config/keys.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "config/credentials.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

template <typename T>
std::string AsText(const T& value) {
  return fmt::format("{}", value);
}

std::string AsAction(OnSigterm action) {
  return action == OnSigterm::kStop ? "stop" : "hand_over";
}

template <uint64_t kLeast>
Result<uint64_t> ParseCount(std::string_view text) {
  return ParseWholeNumber(text, kLeast, INT32_MAX);
}

Result<std::string> AnyName(std::string_view text) {
  return std::string(text);
}

Result<std::string> UidInDecimal(std::string_view text) {
  return ParseUser(text).map(AsText<uint32_t>);
}

// Case and separators do not matter. Gives the choice as it is listed.
Result<std::string> ParseChoice(std::string_view text, std::string_view kind,
                                const std::vector<std::string>& choices) {
  const auto letters = [](std::string_view word) {
    return absl::StrReplaceAll(Lowercase(word), {{"_", ""}, {"-", ""}, {" ", ""}});
  };
  const auto choice = std::ranges::find(choices, letters(text), letters);
  if (choice == choices.end()) {
    return Mistake("{} is not {}. {}", Quoted(text), kind, SuggestSpelling(text, choices));
  }
  return *choice;
}

Result<std::string> ParseLogLevel(std::string_view text) {
  return ParseChoice(Lowercase(text) == "warn" ? "warning" : text, "a log level",
                     {"debug", "info", "warning", "error"});
}

Result<std::string> ParseLogFormat(std::string_view text) {
  return ParseChoice(text, "a format of the log", {"text", "json"});
}

Result<OnSigterm> ParseOnSigterm(std::string_view text) {
  ASSIGN_OR_RETURN(action, ParseChoice(text, "stop or hand_over", {"stop", "hand_over"}));
  return action == "stop" ? OnSigterm::kStop : OnSigterm::kHandOver;
}

// Gives the UUID as nvidia-smi prints it, whatever its case, and with or without "GPU-".
Result<std::string> ParseGpuUuid(std::string_view text) {
  constexpr std::string_view kPattern = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  const std::string digits(absl::StripPrefix(Lowercase(text), "gpu-"));
  const auto fits = [](char letter, char expected) {
    return expected == 'x' ? absl::ascii_isxdigit(letter) : letter == expected;
  };
  if (!std::ranges::equal(digits, kPattern, fits)) {
    return Mistake("{} is not a GPU's UUID. Write all of it, as `nvidia-smi -L` prints it: GPU-{}.",
                   Quoted(text), kPattern);
  }
  return "GPU-" + digits;
}

Result<uint64_t> ParseGpuMemory(std::string_view text) {
  if (text.ends_with('%')) {
    return Mistake(
        "{} is a percentage, which only host memory can be: the daemon opens no GPU until "
        "it is leased from. Write a size like 2GiB.",
        Quoted(text));
  }
  return ParseSize(text);
}

template <typename T, typename Parse, typename Show = std::string (*)(const T&)>
Key Value(const char* name, T& member, Parse parse, Show show = AsText<T>) {
  const auto set = [&member, parse](std::string_view text) {
    return parse(text).map([&](const T& value) { member = value; });
  };
  return {.name = name, .set = set, .text = show(member)};
}

// Empty text keeps the default, as `~` does, so that a limit is never lifted by accident.
template <typename T, typename Parse, typename Show = std::string (*)(const T&)>
Key Optional(const char* name, std::optional<T>& member, Parse parse, Show show = AsText<T>) {
  const auto set = [&member, parse](std::string_view text) {
    return text.empty() ? Result<>() : parse(text).map([&](auto value) { member = value; });
  };
  return {.name = name, .set = set, .text = member ? std::optional(show(*member)) : std::nullopt};
}

// A path, whose file is read at once. Empty text names none.
Key File(const char* name, std::string& path, std::string& contents, auto read) {
  const auto set = [&path, &contents, read](std::string_view text) -> Result<> {
    path = text;
    return path.empty() ? Result<>()
                        : read(path).map([&](const std::string& held) { contents = held; });
  };
  return {.name = name, .set = set, .text = path, .contents = path.empty() ? "" : contents};
}

Key Table(const char* name, auto& entries, auto parse_name, auto keys_of) {
  Key table = {.name = name, .parse_name = parse_name};
  table.entry = [&entries, keys_of](const std::string& key) { return keys_of(key, entries[key]); };
  for (auto& [key, entry] : entries) {
    table.keys.push_back(keys_of(key, entry));
  }
  return table;
}

Key TlsKeys(TlsConfig& tls) {
  // An address that asks for TLS gets it, whichever of the two is written first.
  const auto parse_enabled = [&tls](std::string_view text) {
    return ParseBool(text).map([&](bool enabled) { return enabled || tls.enabled; });
  };
  return {.name = "tls",
          .keys = {Value("enabled", tls.enabled, parse_enabled),
                   File("ca_file", tls.ca_file, tls.ca_pem, ReadCertificates),
                   File("cert_file", tls.cert_file, tls.cert_pem, ReadCertificates),
                   File("key_file", tls.key_file, tls.key_pem, ReadPrivateKey),
                   Value("server_name", tls.server_name, ParseServerName)}};
}

Key HeaderKeys(const std::string& name, HeaderConfig& header) {
  const auto once = [&header](Key key) {
    key.set = [&header, set = key.set](std::string_view text) -> Result<> {
      if (!text.empty() && !header.value.empty()) {
        return Mistake("give a header a value or a file, not both.");
      }
      return text.empty() ? Result<>() : set(text);
    };
    return key;
  };
  const auto check = [&header] {
    return header.value.empty() ? Mistake("give the header a 'value' or a 'file'.") : Result<>();
  };
  Key value = once(Value("value", header.value, ParseHeaderValue));
  value.text = header.file.empty() ? value.text : std::nullopt;
  value.is_secret = true;
  const Key file = once(File("file", header.file, header.value, ReadHeaderValue));
  return {.name = name, .keys = {value, file}, .check = check, .has_shorthand = true};
}

Key UpstreamKeys(UpstreamConfig& upstream) {
  const auto parse_address = [&upstream](std::string_view text) {
    upstream.tls.enabled |= AsksForTls(text);
    return ParseGrpcAddress(text);
  };
  // An empty flag clears the user that the file set.
  Key user = Optional("user", upstream.user, ParseUser);
  user.set = [&upstream, set = user.set](std::string_view text) {
    upstream.user.reset();
    return set(text);
  };
  Key headers = Table("headers", upstream.headers, ParseHeaderName, HeaderKeys);
  headers.is_secret = true;
  return {.name = "upstream",
          .keys = {Value("address", upstream.address, parse_address),
                   Value("http_address", upstream.http_address, ParseHttpAddress), user,
                   Value("copy_fallback", upstream.copy_fallback, ParseBool),
                   Value("discover_http", upstream.discover_http, ParseBool), TlsKeys(upstream.tls),
                   headers},
          .check = [&upstream] { return CheckTls(upstream.tls); }};
}

Key DeviceKeys(const std::string& name, CudaDeviceConfig& device) {
  return {.name = name,
          .keys = {Optional("limit", device.limit, ParseGpuMemory, ExactSize),
                   Optional("upstream_ordinal", device.upstream_ordinal, ParseCount<0>)}};
}

Key ModelKeys(const std::string& name, ModelConfig& model) {
  return {.name = name,
          .keys = {Optional("max_in_flight", model.max_in_flight, ParseCount<1>),
                   Optional("max_queued", model.max_queued, ParseCount<0>),
                   Value("end_abandoned_sequences", model.end_abandoned_sequences, ParseBool),
                   Optional("stuck_after", model.stuck_after, ParseDuration, ExactDuration)}};
}

Key SessionQuotaKeys(const std::string& name, Quota& quota) {
  return {.name = name,
          .keys = {Optional("memory", quota.memory, ParseHostMemory, ExactSize),
                   Optional("gpu_memory", quota.gpu_memory, ParseGpuMemory, ExactSize),
                   Optional("leases", quota.leases, ParseCount<0>),
                   Optional("requests", quota.requests, ParseCount<0>),
                   Optional("sequences", quota.sequences, ParseCount<0>)}};
}

Key QuotaKeys(const std::string& name, Quota& quota) {
  Key section = SessionQuotaKeys(name, quota);
  section.keys.push_back(Optional("sessions", quota.sessions, ParseCount<0>));
  return section;
}

Key LimitsKeys(LimitsConfig& limits) {
  return {.name = "limits",
          .keys = {QuotaKeys("total", limits.total), QuotaKeys("per_user", limits.per_user),
                   SessionQuotaKeys("per_session", limits.per_session),
                   Table("users", limits.users, UidInDecimal, QuotaKeys),
                   Table("sessions", limits.sessions, AnyName, SessionQuotaKeys)}};
}

std::map<std::string, Key> ValuesByPath(const Key& section, const std::string& path = "") {
  std::map<std::string, Key> values;
  for (const Key& key : section.keys) {
    if (key.set) {
      values[KeyPath(path, key.name)] = key;
    }
    values.merge(ValuesByPath(key, KeyPath(path, key.name)));
  }
  return values;
}

}  // namespace

Key KeysOf(Config& config) {
  return {.keys = {
              Value("socket", config.socket, ParseSocketPath),
              Optional("socket_group", config.socket_group, ParseGroup),
              Value("instance", config.instance, ParseInstance),
              Optional("admin_group", config.admin_group, ParseGroup),
              Value("log_level", config.log_level, ParseLogLevel),
              Value("log_format", config.log_format, ParseLogFormat),
              Value("stuck_after", config.stuck_after, ParseDuration, ExactDuration),
              Value("on_sigterm", config.on_sigterm, ParseOnSigterm, AsAction),
              Value("shutdown_timeout", config.shutdown_timeout, ParseDuration, ExactDuration),
              Value("resume_grace", config.resume_grace, ParseDuration, ExactDuration),
              Value("busy_poll", config.busy_poll, ParseDuration, ExactDuration),
              LimitsKeys(config.limits),
              UpstreamKeys(config.upstream),
              {.name = "triton_api",
               .keys = {Value("unlink_files", config.triton_api.unlink_files, ParseBool),
                        Value("stage_tensors", config.triton_api.stage_tensors, ParseBool)}},
              {.name = "metrics",
               .keys = {Value("address", config.metrics.address, ParseMetricsAddress)}},
              {.name = "cuda",
               .keys = {Value("limit", config.cuda.limit, ParseGpuMemory, ExactSize),
                        Table("devices", config.cuda.devices, ParseGpuUuid, DeviceKeys)}},
              Table("models", config.models, AnyName, ModelKeys),
          }};
}

std::string KeyPath(const std::string& section, const std::string& name) {
  return section.empty() ? name : section + "." + name;
}

Result<> SetValue(Config& config, const std::string& path, std::string_view text) {
  return ValuesByPath(KeysOf(config)).at(path).set(text);
}

std::vector<std::string> ChangedKeys(Config before, Config after) {
  auto old_values = ValuesByPath(KeysOf(before));
  auto new_values = ValuesByPath(KeysOf(after));
  // A table's entry may be on one side only.
  for (const auto& [path, key] : old_values) {
    new_values.try_emplace(path);
  }
  std::vector<std::string> paths;
  for (const auto& [path, key] : new_values) {
    if (key.text != old_values[path].text || key.contents != old_values[path].contents) {
      paths.push_back(path);
    }
  }
  return paths;
}

}  // namespace tensorlease::daemon
