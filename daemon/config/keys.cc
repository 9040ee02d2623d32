#include "config/keys.h"

#include <algorithm>
#include <limits>
#include <map>

#include "config/address.h"
#include "config/credentials.h"
#include "config/quantity.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

std::string AsText(const std::string& text) {
  return text;
}
std::string AsNumber(uint64_t number) {
  return std::to_string(number);
}
std::string AsBool(bool flag) {
  return flag ? "true" : "false";
}

std::string AsAction(OnSigterm action) {
  return action == OnSigterm::kStop ? "stop" : "hand_over";
}

template <uint64_t kLeast>
Result<uint64_t> ParseCount(std::string_view text) {
  return ParseWholeNumber(text, kLeast, std::numeric_limits<int32_t>::max());
}

Result<std::string> AnyName(std::string_view text) {
  return std::string(text);
}

Result<std::string> UidInDecimal(std::string_view text) {
  return ParseUser(text).map(AsNumber);
}

template <typename T, typename Parse, typename Show>
ValueKey Value(T& member, Parse parse, Show show) {
  return {.set = [&member, parse](std::string_view text) -> Result<> {
            auto value = parse(text);
            RETURN_IF_ERROR(value);
            member = static_cast<T>(*value);
            return {};
          },
          .get = [&member, show] { return std::optional(show(member)); }};
}

// Empty text unsets it.
template <typename T, typename Parse, typename Show>
ValueKey Value(std::optional<T>& member, Parse parse, Show show) {
  return {.set = [&member, parse, show](std::string_view text) -> Result<> {
            member.reset();
            return text.empty() ? Result<>() : Value(member.emplace(), parse, show).set(text);
          },
          .get = [&member, show] { return member ? std::optional(show(*member)) : std::nullopt; }};
}

// Empty text keeps the default, as `~` does, so that a limit is never lifted by accident.
template <typename Parse, typename Show>
ValueKey Limit(std::optional<uint64_t>& member, Parse parse, Show show) {
  ValueKey key = Value(member, parse, show);
  key.set = [set = key.set](std::string_view text) {
    return text.empty() ? Result<>() : set(text);
  };
  return key;
}

// A path, whose file is read at once. Empty text names none.
ValueKey File(std::string& path, std::string& contents,
              Result<std::string> (*read)(const std::string&)) {
  const auto set = [&path, &contents, read](std::string_view text) -> Result<> {
    path = text;
    return path.empty() ? Result<>()
                        : read(path).map([&](const std::string& held) { contents = held; });
  };
  return {.set = set, .get = [&path] { return std::optional(path); }, .contents = &contents};
}

template <typename Entry>
TableKey Table(std::map<std::string, Entry>& entries,
               Result<std::string> (*parse_name)(std::string_view), SectionKey (*keys_of)(Entry&)) {
  const auto entry = [&entries, keys_of](const std::string& name) {
    return keys_of(entries[name]);
  };
  const auto names = [&entries] {
    std::vector<std::string> all;
    all.reserve(entries.size());
    for (const auto& named : entries) {
      all.push_back(named.first);
    }
    return all;
  };
  return {.parse_name = parse_name, .entry = entry, .names = names};
}

SectionKey TlsKeys(TlsConfig& tls) {
  // An address that asks for TLS gets it, whichever of the two is written first.
  const auto parse_enabled = [&tls](std::string_view text) {
    return ParseBool(text).map([&](bool enabled) { return enabled || tls.enabled; });
  };
  return {{
      {"enabled", Value(tls.enabled, parse_enabled, AsBool)},
      {"ca_file", File(tls.ca_file, tls.ca_pem, ReadCertificates)},
      {"cert_file", File(tls.cert_file, tls.cert_pem, ReadCertificates)},
      {"key_file", File(tls.key_file, tls.key_pem, ReadPrivateKey)},
      {"server_name", Value(tls.server_name, ParseServerName, AsText)},
  }};
}

SectionKey HeaderKeys(HeaderConfig& header) {
  const auto once = [&header](ValueKey key) {
    key.set = [&header, set = key.set](std::string_view text) -> Result<> {
      if (text.empty()) {
        return {};
      }
      if (!header.value.empty()) {
        return Fail(v1::REASON_INVALID_REQUEST, "give a header a value or a file, not both.");
      }
      return set(text);
    };
    return key;
  };
  const auto check = [&header]() -> Result<> {
    if (header.value.empty()) {
      return Fail(v1::REASON_INVALID_REQUEST, "give the header a 'value' or a 'file'.");
    }
    return {};
  };
  ValueKey value = Value(header.value, ParseHeaderValue, AsText);
  value.get = [&header] {
    return header.file.empty() ? std::optional(header.value) : std::nullopt;
  };
  value.is_secret = true;
  const ValueKey file = File(header.file, header.value, ReadHeaderValue);
  return {
      .keys = {{"value", once(value)}, {"file", once(file)}}, .check = check, .shorthand = "value"};
}

SectionKey UpstreamKeys(UpstreamConfig& upstream) {
  const auto parse_address = [&upstream](std::string_view text) {
    upstream.tls.enabled |= AsksForTls(text);
    return ParseGrpcAddress(text);
  };
  TableKey headers = Table(upstream.headers, ParseHeaderName, HeaderKeys);
  headers.holds_secrets = true;
  SectionKey section = {{
      {"address", Value(upstream.address, parse_address, AsText)},
      {"http_address", Value(upstream.http_address, ParseHttpAddress, AsText)},
      {"user", Value(upstream.user, ParseUser, AsNumber)},
      {"copy_fallback", Value(upstream.copy_fallback, ParseBool, AsBool)},
      {"tls", TlsKeys(upstream.tls)},
      {"headers", headers},
  }};
  section.check = [&upstream] { return CheckTls(upstream.tls); };
  return section;
}

SectionKey TritonApiKeys(TritonApiConfig& api) {
  return {{{"unlink_files", Value(api.unlink_files, ParseBool, AsBool)}}};
}

SectionKey MetricsKeys(MetricsConfig& metrics) {
  return {{{"address", Value(metrics.address, ParseMetricsAddress, AsText)}}};
}

SectionKey DeviceKeys(CudaDeviceConfig& device) {
  return {{
      {"limit", Value(device.limit, ParseGpuMemory, ExactSize)},
      {"upstream_ordinal", Value(device.upstream_ordinal, ParseCount<0>, AsNumber)},
  }};
}

SectionKey CudaKeys(CudaConfig& cuda) {
  return {{
      {"limit", Value(cuda.limit, ParseGpuMemory, ExactSize)},
      {"devices", Table(cuda.devices, ParseGpuUuid, DeviceKeys)},
  }};
}

SectionKey ModelKeys(ModelConfig& model) {
  return {{
      {"max_in_flight", Value(model.max_in_flight, ParseCount<1>, AsNumber)},
      {"max_queued", Value(model.max_queued, ParseCount<0>, AsNumber)},
      {"end_abandoned_sequences", Value(model.end_abandoned_sequences, ParseBool, AsBool)},
  }};
}

SectionKey SessionQuotaKeys(Quota& quota) {
  return {{
      {"memory", Limit(quota.memory, ParseHostMemory, ExactSize)},
      {"gpu_memory", Limit(quota.gpu_memory, ParseGpuMemory, ExactSize)},
      {"leases", Limit(quota.leases, ParseCount<0>, AsNumber)},
      {"requests", Limit(quota.requests, ParseCount<0>, AsNumber)},
      {"sequences", Limit(quota.sequences, ParseCount<0>, AsNumber)},
  }};
}

SectionKey QuotaKeys(Quota& quota) {
  SectionKey section = SessionQuotaKeys(quota);
  section.keys.push_back({"sessions", Limit(quota.sessions, ParseCount<0>, AsNumber)});
  return section;
}

SectionKey LimitsKeys(LimitsConfig& limits) {
  return {{
      {"total", QuotaKeys(limits.total)},
      {"per_user", QuotaKeys(limits.per_user)},
      {"per_session", SessionQuotaKeys(limits.per_session)},
      {"users", Table(limits.users, UidInDecimal, QuotaKeys)},
      {"sessions", Table(limits.sessions, AnyName, SessionQuotaKeys)},
  }};
}

Result<> SetValueIn(const SectionKey& section, std::string_view path, std::string_view text) {
  const size_t dot = path.find('.');
  const auto key = std::ranges::find(section.keys, path.substr(0, dot), &Key::name);
  Expect(key != section.keys.end(), "the path names a key");
  if (dot == std::string_view::npos) {
    return std::get<ValueKey>(key->content).set(text);
  }
  return SetValueIn(std::get<SectionKey>(key->content), path.substr(dot + 1), text);
}

}  // namespace

SectionKey KeysOf(Config& config) {
  return {{
      {"socket", Value(config.socket, ParseSocketPath, AsText)},
      {"socket_group", Value(config.socket_group, ParseGroup, AsNumber)},
      {"instance", Value(config.instance, ParseInstance, AsText)},
      {"admin_group", Value(config.admin_group, ParseGroup, AsNumber)},
      {"log_level", Value(config.log_level, ParseLogLevel, AsText)},
      {"on_sigterm", Value(config.on_sigterm, ParseOnSigterm, AsAction)},
      {"shutdown_timeout", Value(config.shutdown_timeout, ParseDuration, ExactDuration)},
      {"resume_grace", Value(config.resume_grace, ParseDuration, ExactDuration)},
      {"busy_poll", Value(config.busy_poll, ParseDuration, ExactDuration)},
      {"limits", LimitsKeys(config.limits)},
      {"upstream", UpstreamKeys(config.upstream)},
      {"triton_api", TritonApiKeys(config.triton_api)},
      {"metrics", MetricsKeys(config.metrics)},
      {"cuda", CudaKeys(config.cuda)},
      {"models", Table(config.models, AnyName, ModelKeys)},
  }};
}

Result<> SetValue(Config& config, std::string_view path, std::string_view text) {
  return SetValueIn(KeysOf(config), path, text);
}

}  // namespace tensorlease::daemon
